/* A Cortex-M or RV32 board in QEMU, whose files are reached by semihosting. */
#include "board.h"

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_SEEK = 10, SYS_EXIT_EXTENDED = 32 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, APPLICATION_EXIT = 0x20026, FAULT_STATUS = 3 };

int main(void);
void reset(void);
void fault(void);
uintptr_t semihost(uintptr_t operation, const uintptr_t *arguments);

static uintptr_t input_file, output_file;

static uintptr_t ask(uintptr_t operation, uintptr_t first, uintptr_t second, uintptr_t third) {
  uintptr_t arguments[3];
  arguments[0] = first, arguments[1] = second, arguments[2] = third;
  return semihost(operation, arguments);
}

void open_files(void) {
  if (!input_file) input_file = ask(SYS_OPEN, (uintptr_t)"inputs", READ_BINARY, 6);
  if (!output_file) output_file = ask(SYS_OPEN, (uintptr_t)"outputs", WRITE_BINARY, 7);
  ask(SYS_SEEK, input_file, 0, 0);
}

void read_inputs(void *to, uint32_t size) { ask(SYS_READ, input_file, (uintptr_t)to, size); }
void write_outputs(const void *from, uint32_t size) { ask(SYS_WRITE, output_file, (uintptr_t)from, size); }
__attribute__((aligned(4))) void fault(void) { ask(SYS_EXIT_EXTENDED, APPLICATION_EXIT, FAULT_STATUS, 0); }

#ifdef __arm__
#define REGISTER(address) (*(volatile uint32_t *)(address))
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_VALUE REGISTER(0xE000E018)
#define CCR REGISTER(0xE000ED14)
#define CPACR REGISTER(0xE000ED88)

__asm__(".section .vectors, \"a\"\n .word stack_end, reset, fault, fault, fault, fault, fault\n"
        ".text\n .syntax unified\n .thumb\n"
        ".globl semihost\n .thumb_func\n semihost: bkpt 0xab\n bx lr\n"
        ".globl call_on_stack\n .thumb_func\n"
        "call_on_stack: push {r4, lr}\n mov r4, sp\n mov sp, r2\n blx r1\n mov sp, r4\n pop {r4, pc}");

static void set_up(void) {
  if (USES_COPROCESSOR) CPACR |= 0xFu << 20;
#ifdef __ARM_ARCH_6M__ /* which the board's Cortex-M3 stands in for */
  CCR |= 8;            /* an unaligned access faults */
#endif
  __asm__ volatile("dsb\n isb");
}

/* QEMU's clock advances by a nanosecond for each instruction. */
void start_counting(void) {
  SYSTICK_CONTROL = 0;
  SYSTICK_RELOAD = 0xFFFFFF;
  SYSTICK_VALUE = 0;
  SYSTICK_CONTROL = 5;
}

uint32_t instructions(void) {
  uint32_t ticks = (0x1000000 - SYSTICK_VALUE) & 0xFFFFFF;
  return SYSTICK_CONTROL >> 16 & 1 ? 0 : (uint32_t)((uint64_t)ticks * 1000 / CLOCK_MHZ);
}
#else
#define CSR(instruction) ".option push\n .option arch, +zicsr\n" instruction "\n .option pop"

__asm__(".section .vectors, \"ax\"\n la sp, stack_end\n j reset\n"
        ".text\n .option push\n .option norvc\n .balign 16\n"
        ".globl semihost\n semihost: slli zero, zero, 31\n ebreak\n srai zero, zero, 7\n ret\n .option pop\n"
        ".globl call_on_stack\n call_on_stack: addi sp, sp, -16\n sw ra, 0(sp)\n sw s0, 4(sp)\n mv s0, sp\n mv sp, a2\n"
        "jalr a1\n mv sp, s0\n lw ra, 0(sp)\n lw s0, 4(sp)\n addi sp, sp, 16\n ret");

static void set_up(void) {
  __asm__ volatile(CSR("csrw mtvec, %0") : : "r"(fault));
  if (USES_COPROCESSOR) __asm__ volatile(CSR("csrs mstatus, %0") : : "r"(1 << 13 | 1 << 9)); /* floats, vectors */
}

static uint64_t started;

static uint64_t retired(void) {
  uint32_t high, low, again;
  do {
    __asm__ volatile(CSR("csrr %0, minstreth\n csrr %1, minstret\n csrr %2, minstreth")
                     : "=r"(high), "=r"(low), "=r"(again));
  } while (high != again);
  return (uint64_t)high << 32 | low;
}

void start_counting(void) { started = retired(); }

uint32_t instructions(void) {
  uint64_t count = retired() - started;
  return count >> 32 ? 0 : (uint32_t)count;
}
#endif

/* QEMU has loaded the data and cleared the rest. */
void reset(void) {
  set_up();
  ask(SYS_EXIT_EXTENDED, APPLICATION_EXIT, (uintptr_t)main(), 0);
}
