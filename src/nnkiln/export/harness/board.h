/* What check.c asks of the machine that it runs on. */
#include <stdint.h>

/* Starts to read "inputs" from its beginning. "outputs" only grows. */
void open_files(void);
void read_inputs(void *to, uint32_t size);
void write_outputs(const void *from, uint32_t size);

void start_counting(void);
/* Since then; 0 if this machine cannot tell, or its counter ran over. */
uint32_t instructions(void);

int call_on_stack(void *arena, int (*function)(void *), void *stack_top);

/* The address sanitizer catches reads of a guard too. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define forbid ASAN_POISON_MEMORY_REGION
#define allow ASAN_UNPOISON_MEMORY_REGION
#else
#define forbid(start, size) ((void)0)
#define allow(start, size) ((void)0)
#endif
