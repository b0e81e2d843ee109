// The primitives that kernels are written in. amd/ and nvidia/ each define all of them:
//
//   threads.h  thread and block indices; barriers, shuffles, votes, atomics; clusters; PDL
//   memory.h   loads at any alignment; asynchronous copies to shared memory
//   numbers.h  exp2 and log2; conversions of bf16, fp16 and fp8; byte permutes
//   matrix.h   the matrix instruction: see matrix.h here
//
// TARGET, WAVE_SIZE and other traits are in common.h, and come from targets.def.
// Every lane of a wave must reach a wave_* function or a matrix function together.
#ifndef HK_TARGET_TARGET_H
#define HK_TARGET_TARGET_H

#include "target/common.h"

#ifdef __NVCC__
#include "target/nvidia/memory.h"
#include "target/nvidia/numbers.h"
#include "target/nvidia/threads.h"
#else
#include "target/amd/memory.h"
#include "target/amd/numbers.h"
#include "target/amd/threads.h"
#endif

#endif
