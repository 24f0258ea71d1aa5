/* A machine with an operating system. */
#include <stdio.h>
#include <stdlib.h>

#include "board.h"

static FILE *input_file, *output_file;

void open_files(void) {
  if (!input_file) input_file = fopen("inputs", "rb");
  if (!output_file) output_file = fopen("outputs", "wb");
  if (!input_file || !output_file) exit(2);
  rewind(input_file);
}

void read_inputs(void *to, uint32_t size) {
  if (fread(to, 1, size, input_file) != size) exit(2);
}

void write_outputs(const void *from, uint32_t size) {
  if (fwrite(from, 1, size, output_file) != size) exit(2);
}

void start_counting(void) {}
uint32_t instructions(void) { return 0; }

#if defined(PORTABLE_C) /* whose stack is its compiler's affair */
int call_on_stack(void *arena, int (*function)(void *), void *stack_top) {
  (void)stack_top;
  return function(arena);
}
#elif defined(__aarch64__)
__asm__(".text\n.globl call_on_stack\ncall_on_stack:\n"
        "stp x29, x30, [sp, #-16]!\n mov x29, sp\n mov sp, x2\n blr x1\n mov sp, x29\n ldp x29, x30, [sp], #16\n ret");
#else
__asm__(".text\n.globl call_on_stack\ncall_on_stack:\n"
        "push %rbp\n mov %rsp, %rbp\n mov %rdx, %rsp\n call *%rsi\n mov %rbp, %rsp\n pop %rbp\n ret");
#endif
