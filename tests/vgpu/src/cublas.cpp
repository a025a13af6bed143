// cuBLAS and cuBLASLt: a product takes time by its FLOPs. The real headers are left out, as only leading
// arguments matter here, and a function that ignores all of its arguments needs no signature.
#include <cstring>

#include "streams.h"

using namespace vgpu;

namespace {

constexpr int kOk = 0, kExecutionFailed = 13;

struct Handle {
  cudaStream_t stream = nullptr;
};
struct Layout {
  double rows, columns, batch = 1;
};

int multiply(cudaStream_t stream, double products) {
  return launch_kernel(stream, "vgpu_gemm", settings().kernel_ns + 2 * products / settings().flops_per_ns) ? kExecutionFailed : kOk;
}

}  // namespace

#define IGNORED(name) \
  int name() { return kOk; }
#define GEMM(name) \
  int name(Handle* h, int, int, int m, int n, int k) { return multiply(h->stream, 1.0 * m * n * k); }
#define BATCHED_GEMM(name)                                                                                 \
  int name(Handle* h, int, int, int m, int n, int k, void*, void*, int, int64_t, void*, int, int64_t, void*, \
           void*, int, int64_t, int batch) {                                                               \
    return multiply(h->stream, 1.0 * m * n * k * batch);                                                   \
  }
#define GEMV(name) \
  int name(Handle* h, int, int m, int n) { return multiply(h->stream, 1.0 * m * n); }
#define DOT(name) \
  int name(Handle* h, int n) { return multiply(h->stream, n); }

extern "C" {

int cublasCreate_v2(Handle** handle) { return *handle = new Handle, kOk; }
int cublasSetStream_v2(Handle* handle, cudaStream_t stream) { return handle->stream = stream, kOk; }
int cublasGetMathMode(Handle*, int* mode) { return *mode = 0, kOk; }
int cublasGetPointerMode_v2(Handle*, int* mode) { return *mode = 0, kOk; }
IGNORED(cublasDestroy_v2) IGNORED(cublasSetMathMode) IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetWorkspace_v2) IGNORED(cublasSetSmCountTarget)

GEMM(cublasSgemm_v2) GEMM(cublasDgemm_v2) GEMM(cublasSgemmEx) GEMM(cublasGemmEx)
BATCHED_GEMM(cublasSgemmStridedBatched) BATCHED_GEMM(cublasDgemmStridedBatched)
GEMV(cublasSgemv_v2) GEMV(cublasDgemv_v2)
DOT(cublasSdot_v2) DOT(cublasDdot_v2) DOT(cublasDotEx)

int cublasGemmStridedBatchedEx(Handle* h, int, int, int m, int n, int k, void*, void*, int, int, int64_t, void*, int,
                               int, int64_t, void*, void*, int, int, int64_t, int batch) {
  return multiply(h->stream, 1.0 * m * n * k * batch);
}

int cublasLtMatmulDescCreate(void** description) { return *description = description, kOk; }
int cublasLtMatmulPreferenceCreate(void** preference) { return *preference = preference, kOk; }
IGNORED(cublasLtMatmulDescDestroy) IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulPreferenceDestroy) IGNORED(cublasLtMatmulPreferenceSetAttribute)

int cublasLtMatrixLayoutCreate(Layout** layout, int, uint64_t rows, uint64_t columns) {
  return *layout = new Layout{double(rows), double(columns)}, kOk;
}
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, kOk; }

int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const int* value) {
  constexpr int kBatchCount = 5;
  if (attribute == kBatchCount) layout->batch = *value;
  return kOk;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* count) {
  constexpr size_t kResultBytes = 96;
  memset(results, 0, kResultBytes);
  return *count = 1, kOk;
}

int cublasLtMatmul(void*, void*, void*, void*, Layout* a, void*, void*, void*, void*, void*, void*, Layout* result,
                   void*, void*, size_t, cudaStream_t stream) {
  return multiply(stream, a->rows * a->columns * result->columns * result->batch);
}

}  // extern "C"
