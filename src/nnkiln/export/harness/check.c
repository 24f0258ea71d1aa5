/* Runs an exported model in exactly its arena and its stack, with guards on both sides of each.

   The file "inputs" holds the inputs of each run in turn. All runs are done twice: in memory that starts as 0x00, and
   then as 0xFF. For each run the file "outputs" gets three words (the status, the faults and the instructions) and
   then the outputs. settings.h describes the model. */
#include "board.h"
#include "settings.h"

#define GUARD_BYTES 256
#define STACK_ROOM (STACK_BYTES + (ROWS ? 32 : 0)) /* for the frames of run_model and read_row */
enum { ARENA_GUARD = 1, STACK_GUARD = 2, INPUT_CHANGED = 4, ROWS_ASKED = 8 };

int example_main(void);

static const uint32_t inputs[][2] = {INPUTS {0, 0}}, outputs[][2] = {OUTPUTS {0, 0}}; /* offsets and sizes */
static unsigned char arena_block[GUARD_BYTES + ARENA_BYTES + GUARD_BYTES] __attribute__((aligned(GUARD_BYTES)));
static unsigned char stack_block[GUARD_BYTES + STACK_ROOM + GUARD_BYTES] __attribute__((aligned(GUARD_BYTES)));
static unsigned char given[ARENA_BYTES];
static int next_row;

#if ROWS
static unsigned char streamed[FIRST_INPUT_BYTES];

static int read_row(void *context, int row, void *to) {
  const unsigned char *from = (unsigned char *)context + (uint32_t)row * (sizeof streamed / ROWS);
  unsigned char *at = (unsigned char *)to, *end = at + sizeof streamed / ROWS;
  while (at != end) *at++ = *from++;
  next_row = row == next_row ? row + 1 : -1;
  return 0;
}

static int run_model(void *arena) { return RUN(arena, read_row, streamed); }
#else
#define streamed given
#define run_model RUN
#endif

static unsigned char pattern(uint32_t at, int fill) { return (unsigned char)((0xA5 + 7 * at) ^ (uint32_t)fill); }

static void prepare(unsigned char *block, uint32_t size, int fill) {
  uint32_t at;
  for (at = 0; at < size; ++at) block[GUARD_BYTES + at] = (unsigned char)fill;
  for (at = 0; at < GUARD_BYTES; ++at) block[at] = block[GUARD_BYTES + size + at] = pattern(at, fill);
}

static int is_breached(const unsigned char *block, uint32_t size, int fill) {
  uint32_t at;
  for (at = 0; at < GUARD_BYTES; ++at)
    if (block[at] != pattern(at, fill) || block[GUARD_BYTES + size + at] != pattern(at, fill)) return 1;
  return 0;
}

static uint32_t call(int (*function)(void *)) {
  int status;
  forbid(arena_block, GUARD_BYTES);
  forbid(arena_block + GUARD_BYTES + ARENA_BYTES, GUARD_BYTES);
  status = call_on_stack(arena_block + GUARD_BYTES, function, stack_block + GUARD_BYTES + STACK_ROOM);
  allow(arena_block, sizeof arena_block);
  return (uint32_t)status;
}

static void run_once(int fill) {
  unsigned char *arena = arena_block + GUARD_BYTES;
  uint32_t record[3] = {0, 0, 0}, at, k;
  if (ROWS) read_inputs(streamed, inputs[0][1]);
  next_row = 0;
  for (k = ROWS != 0; k != INPUT_COUNT; ++k) {
    read_inputs(given + inputs[k][0], inputs[k][1]);
    for (at = inputs[k][0]; at < inputs[k][0] + inputs[k][1]; ++at) arena[at] = given[at];
  }
  start_counting();
  record[0] = call(run_model);
  record[2] = instructions();
  if (!record[0] && next_row != ROWS) record[1] |= ROWS_ASKED;
  if (is_breached(arena_block, ARENA_BYTES, fill)) record[1] |= ARENA_GUARD;
  if (is_breached(stack_block, STACK_ROOM, fill)) record[1] |= STACK_GUARD;
  for (k = 0; KEEPS_INPUTS && k != INPUT_COUNT; ++k)
    for (at = inputs[k][0]; at < inputs[k][0] + inputs[k][1]; ++at)
      if (arena[at] != given[at]) record[1] |= INPUT_CHANGED;
  write_outputs(record, sizeof record);
  for (k = 0; k != OUTPUT_COUNT; ++k) write_outputs(arena + outputs[k][0], outputs[k][1]);
}

int main(void) {
  int fill, run;
  example_main();
  for (fill = 0; fill <= 0xFF; fill += 0xFF) {
    open_files();
    prepare(arena_block, ARENA_BYTES, fill);
    prepare(stack_block, STACK_ROOM, fill);
    call(INIT);
    for (run = 0; run < RUNS; ++run) run_once(fill);
  }
  return 0;
}
