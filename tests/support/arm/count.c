/* A QEMU plugin that prints how many instructions the guest executed. Debian ships no header for these declarations. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*callback)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*callback)(uint64_t, void *), void *data);
size_t qemu_plugin_tb_n_insns(const void *block);

int qemu_plugin_version = PLUGIN_VERSION;
static uint64_t executed;

static void on_execute(unsigned cpu, void *length) { executed += (uintptr_t)length; }

static void on_translate(uint64_t id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void on_finish(uint64_t id, void *data) { fprintf(stderr, "%" PRIu64 "\n", executed); }

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
    qemu_plugin_register_atexit_cb(id, on_finish, NULL);
    return 0;
}
