// cuDNN's older API, for convolutions and batch norm. As in cublas.cpp, arguments that come last and are of no
// interest are left out.
#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "streams.h"

using namespace vgpu;

namespace {

constexpr int kOk = 0, kExecutionFailed = 5000;

struct Handle {
  cudaStream_t stream = nullptr;
};

struct Shape {
  int type = 0;
  std::vector<int> sizes;
  double elements() const { return std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies()); }
};

struct Choice {  // of an algorithm
  int algorithm, status;
  float time;
  size_t memory;
  int deterministic, math, reserved[3];
};

int run(Handle* handle, double cost_ns) {
  return launch_kernel(handle->stream, "vgpu_cudnn", settings().kernel_ns + cost_ns) ? kExecutionFailed : kOk;
}

int convolve(Handle* handle, const Shape* filter, const Shape* output) {
  return run(handle, 2 * output->elements() * filter->elements() / filter->sizes[0] / settings().flops_per_ns);
}

int normalise(Handle* handle, const Shape* input) {
  constexpr double kBytesPerElement = 12;
  return run(handle, input->elements() * kBytesPerElement / settings().memory_bytes_per_ns);
}

int choose(int* count, Choice* choices) { return *count = 1, *choices = {.algorithm = 1, .deterministic = 1}, kOk; }

}  // namespace

#define IGNORED(name) \
  int name() { return kOk; }
#define DESCRIPTOR(kind)                                                                 \
  int cudnnCreate##kind##Descriptor(Shape** shape) { return *shape = new Shape, kOk; } \
  int cudnnDestroy##kind##Descriptor(Shape* shape) { return delete shape, kOk; }
#define ALGORITHMS(pass)                                                                                         \
  int cudnnGetConvolution##pass##Algorithm_v7(P, P, P, P, P, int, int* count, Choice* choices) {                 \
    return choose(count, choices);                                                                               \
  }                                                                                                              \
  int cudnnFindConvolution##pass##AlgorithmEx(P, P, P, P, P, P, P, P, int, int* count, Choice* choices) {        \
    return choose(count, choices);                                                                               \
  }                                                                                                              \
  int cudnnGetConvolution##pass##WorkspaceSize(P, P, P, P, P, int, size_t* bytes) { return *bytes = 0, kOk; }

using P = const void*;

extern "C" {

int cudnnCreate(Handle** handle) { return *handle = new Handle, kOk; }
int cudnnSetStream(Handle* handle, cudaStream_t stream) { return handle->stream = stream, kOk; }

DESCRIPTOR(Tensor) DESCRIPTOR(Filter) DESCRIPTOR(Convolution)
IGNORED(cudnnSetConvolutionNdDescriptor) IGNORED(cudnnSetConvolutionGroupCount) IGNORED(cudnnSetConvolutionMathType)
ALGORITHMS(Forward) ALGORITHMS(BackwardData) ALGORITHMS(BackwardFilter)

int cudnnSetTensorNdDescriptor(Shape* shape, int type, int count, const int* sizes) {
  return *shape = {type, {sizes, sizes + count}}, kOk;
}

int cudnnSetFilterNdDescriptor(Shape* shape, int type, int, int count, const int* sizes) {
  return cudnnSetTensorNdDescriptor(shape, type, count, sizes);
}

int cudnnConvolutionForward(Handle* h, P, P, P, Shape* filter, P, P, int, P, size_t, P, Shape* output) {
  return convolve(h, filter, output);
}
int cudnnConvolutionBackwardData(Handle* h, P, Shape* filter, P, Shape* output) { return convolve(h, filter, output); }
int cudnnConvolutionBackwardFilter(Handle* h, P, P, P, Shape* output, P, P, int, P, size_t, P, Shape* filter) {
  return convolve(h, filter, output);
}

int cudnnBatchNormalizationForwardInference(Handle* h, int, P, P, Shape* input) { return normalise(h, input); }
int cudnnBatchNormalizationForwardTrainingEx(Handle* h, int, int, P, P, Shape* input) { return normalise(h, input); }
int cudnnBatchNormalizationBackwardEx(Handle* h, int, int, P, P, P, P, Shape* input) { return normalise(h, input); }

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(P, int, int, P, P, P, P, P, size_t* bytes) { return *bytes = 0, kOk; }
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(P, int, int, P, P, size_t* bytes) { return *bytes = 0, kOk; }
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(P, int, int, P, P, P, P, P, P, P, size_t* bytes) { return *bytes = 0, kOk; }

}  // extern "C"
