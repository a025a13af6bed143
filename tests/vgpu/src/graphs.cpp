// A graph is a list: branches that were captured on several streams replay one after another.
#include "graphs.h"
#include "tracing.h"

#include <pthread.h>

#include <utility>

using namespace vgpu;

struct CUgraph_st {
  std::vector<Op> ops;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

std::vector<std::shared_ptr<Capture>>& captures() {
  static auto* open = new std::vector<std::shared_ptr<Capture>>;
  return *open;
}

}  // namespace

cudaError_t vgpu::add_to_capture(Stream& stream, Op op) {
  if (stream.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
  stream.capture->graph->ops.push_back(std::move(op));
  return cudaSuccess;
}

void vgpu::join_capture(Stream& stream, const std::shared_ptr<Capture>& capture) {
  if (stream.capture) return;
  stream.capture = capture;
  capture->streams.push_back(&stream);
}

cudaError_t vgpu::invalidate(Capture& capture, cudaError_t why) {
  capture.invalidated = true;
  return why;
}

cudaError_t vgpu::refuse_during_capture() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& capture : captures()) {
    const bool own = pthread_equal(capture->thread, pthread_self()) && capture->mode != cudaStreamCaptureModeRelaxed;
    if (own || (capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal))
      return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  VGPU_ENTER();
  static unsigned long long count = 0;
  Lock lock = lock_streams();
  Stream& stream = stream_of(lock, handle);
  if (&stream != handle) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream.capture) return fail(cudaErrorIllegalState);
  captures().push_back(std::make_shared<Capture>(Capture{++count, new CUgraph_st, mode, pthread_self()}));
  join_capture(stream, captures().back());
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  const std::shared_ptr<Capture> capture = stream_of(lock, handle).capture;
  if (!capture) return fail(cudaErrorIllegalState);
  for (Stream* stream : std::exchange(capture->streams, {})) stream->capture.reset();
  std::erase(captures(), capture);
  *graph = capture->invalidated ? nullptr : capture->graph;
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  const Capture* capture = stream_of(lock, handle).capture.get();
  *status = !capture               ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture ? capture->graph : nullptr;
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->ops.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long) {
  *exec = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t handle) {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000);
  Lock lock = lock_streams();
  for (const Op& op : exec->ops) VGPU_TRY(enqueue(lock, stream_of(lock, handle), op));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) { return delete exec, cudaSuccess; }

// What a graph owns this way is never released.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t, unsigned, unsigned) {
  return *object = static_cast<cudaUserObject_t>(pointer), cudaSuccess;
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }
