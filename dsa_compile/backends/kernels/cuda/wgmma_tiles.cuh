// wgmma whose N side is a tile of tokens, in several widths. The tests emulate this file on a CPU.

#include "warpgroup.cuh"

// Wait for all but the last PENDING commits, where their sums are not read yet.
template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)

// c [64, N] += a [64, 16] @ b [N, 16].T, whose rows are the lines of one panel. It may have more than 64.
#define DEFINE_WGMMA_RS_LINES(N, sums, fragments, descriptor, ...)                                            \
  DEVICE void wgmma_rs_lines(float (&c)[N / 2], const uint4& a, u32 b) {                                      \
    asm volatile("{ " WHOLE(b, descriptor) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 "        \
                 "{" sums "}, {" fragments "}, b, 1, 1, 1, 0; }"                                              \
                 : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b));                             \
  }
DEFINE_WGMMA_RS_LINES(16, "%0, %1, %2, %3, %4, %5, %6, %7", "%8, %9, %10, %11", %12, SUMS_8(0))
DEFINE_WGMMA_RS_LINES(32, TEN() "%10, %11, %12, %13, %14, %15", "%16, %17, %18, %19", %20, SUMS_16(0))
DEFINE_WGMMA_RS_LINES(48, TEN() TEN(1) "%20, %21, %22, %23", "%24, %25, %26, %27", %28, SUMS_16(0), SUMS_8(16))
DEFINE_WGMMA_RS_LINES(64, TEN() TEN(1) TEN(2) "%30, %31", "%32, %33, %34, %35", %36, SUMS_32(0))
DEFINE_WGMMA_RS_LINES(80, TEN() TEN(1) TEN(2) "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39", "%40, %41, %42, %43", %44, SUMS_32(0), SUMS_8(32))
DEFINE_WGMMA_RS_LINES(96, TEN() TEN(1) TEN(2) TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47", "%48, %49, %50, %51", %52, SUMS_32(0), SUMS_16(32))
DEFINE_WGMMA_RS_LINES(112, TEN() TEN(1) TEN(2) TEN(3) TEN(4) "%50, %51, %52, %53, %54, %55", "%56, %57, %58, %59", %60, SUMS_32(0), SUMS_16(32), SUMS_8(48))
DEFINE_WGMMA_RS_LINES(128, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63", "%64, %65, %66, %67", %68, SUMS_32(0), SUMS_32(32))
DEFINE_WGMMA_RS_LINES(144, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) "%70, %71", "%72, %73, %74, %75", %76, SUMS_32(0), SUMS_32(32), SUMS_8(64))
DEFINE_WGMMA_RS_LINES(160, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79", "%80, %81, %82, %83", %84, SUMS_32(0), SUMS_32(32), SUMS_16(64))
DEFINE_WGMMA_RS_LINES(176, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) "%80, %81, %82, %83, %84, %85, %86, %87", "%88, %89, %90, %91", %92, SUMS_32(0), SUMS_32(32), SUMS_16(64), SUMS_8(80))
DEFINE_WGMMA_RS_LINES(192, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) "%90, %91, %92, %93, %94, %95", "%96, %97, %98, %99", %100, SUMS_32(0), SUMS_32(32), SUMS_32(64))
