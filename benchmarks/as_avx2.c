/* Shows a whole process an AVX2 CPU, so that every runtime in it picks its AVX2 kernels. For Linux on x86-64.
 *
 *     cc -O2 -shared -fPIC benchmarks/as_avx2.c -o as_avx2.so
 *     LD_PRELOAD=./as_avx2.so python benchmarks/speed.py ...
 *
 * The kernel makes CPUID fault, and the handler answers in its place, without AVX-512, VNNI, AMX and GFNI.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *code = (const unsigned char *)r[REG_RIP];
    if (info->si_code != SI_KERNEL || code[0] != 0x0F || code[1] != 0xA2) {
        signal(number, SIG_DFL); /* a real fault, which now comes again */
        return;
    }
    unsigned leaf = r[REG_RAX], part = r[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, part, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && part == 0) {
        b &= ~0xDC230000u;
        c &= ~0x00005942u;
        d &= ~0x03C0010Cu;
    } else if (leaf == 7) {
        a = d = 0;
    }
    r[REG_RAX] = a, r[REG_RBX] = b, r[REG_RCX] = c, r[REG_RDX] = d;
    r[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("as_avx2: this CPU cannot hide its features");
        exit(1);
    }
}
