/* Runs a compiled image: harness FILE. The file holds regions, each a size and its bytes: two counts, the places,
 * the scratch and then the bases. The arguments are written back over its start. Each region ends at an unmapped page. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int run(uintptr_t *context);

static int never_stop(void *scratch) { return 0; }

static void *read_region(FILE *file, int64_t *size) {
    if (fread(size, sizeof *size, 1, file) != 1) exit(100);
    size_t page = sysconf(_SC_PAGESIZE), usable = (*size + page - 1) / page * page;
    char *pages = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + usable, page, PROT_NONE)) exit(101);
    if (fread(pages + usable - *size, 1, *size, file) != (size_t)*size) exit(102);
    return pages + usable - *size;
}

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "r+b") : NULL;
    if (!file) return 103;
    int64_t size, *counts = read_region(file, &size), bases_count = counts[0], arguments = counts[1];
    int64_t *sizes = calloc(bases_count, sizeof *sizes);
    void **bases = calloc(bases_count, sizeof *bases);
    uintptr_t context[32] = {[BASES] = (uintptr_t)bases};
    context[PLACES] = (uintptr_t)read_region(file, &size);
    uintptr_t *scratch = (uintptr_t *)read_region(file, &size) + 8; /* after its header */
    scratch[SPENT] = 0, scratch[CHECK] = (uintptr_t)never_stop;
    context[SCRATCH] = (uintptr_t)scratch;
    for (int k = 0; k < bases_count; k++) bases[k] = read_region(file, &sizes[k]);
    getppid(); /* for count.c */
    if (run(context)) return 1;
    getppid();
    rewind(file);
    for (int k = 1; k <= arguments; k++) fwrite(bases[k], 1, sizes[k], file);
    return fclose(file) != 0;
}
