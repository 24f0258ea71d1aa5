/* A QEMU plugin. Between two calls of getppid() it counts the guest's blocks, and then prints a line for each that ran:
 * "block", its address, how often it ran, and its instructions. Debian ships no header for these declarations. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*callback)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t id, void (*callback)(uint64_t, unsigned, int64_t, int64_t));
size_t qemu_plugin_tb_n_insns(const void *block);
uint64_t qemu_plugin_tb_vaddr(const void *block);
void *qemu_plugin_tb_get_insn(const void *block, size_t number);
const uint32_t *qemu_plugin_insn_haddr(const void *instruction);

enum { GETPPID = 173 };
int qemu_plugin_version = PLUGIN_VERSION;
static int is_counting;
static struct block {
    struct block *next;
    uint64_t address, runs, length;
    uint32_t words[];
} *blocks;

static void on_execute(unsigned cpu, void *block) { ((struct block *)block)->runs += is_counting; }

static void on_translate(uint64_t id, void *translated) {
    size_t length = qemu_plugin_tb_n_insns(translated);
    struct block *block = malloc(sizeof *block + 4 * length);
    *block = (struct block){blocks, qemu_plugin_tb_vaddr(translated), 0, length};
    for (size_t k = 0; k < length; k++) block->words[k] = *qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(translated, k));
    qemu_plugin_register_vcpu_tb_exec_cb(translated, on_execute, 0, blocks = block);
}

static void on_call(uint64_t id, unsigned cpu, int64_t number, int64_t result) {
    if (number != GETPPID || (is_counting = !is_counting)) return;
    for (struct block *block = blocks; block; block->runs = 0, block = block->next) {
        if (!block->runs) continue;
        printf("block %" PRIx64 " %" PRIx64, block->address, block->runs);
        for (size_t k = 0; k < block->length; k++) printf(" %" PRIx32, block->words[k]);
        putchar('\n');
    }
    fflush(stdout);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, on_call);
    return 0;
}
