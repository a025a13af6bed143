// The runtime API's streams, events and synchronisation.
#include "graphs.h"
#include "tracing.h"

using namespace vgpu;

struct CUevent_st {
  int device;
  bool timing;
  std::shared_ptr<Mark> mark;        // of its latest record
  std::shared_ptr<Capture> capture;  // if that was captured
};

namespace {

cudaError_t check_readable(const CUevent_st& event) {
  if (event.capture) return invalidate(*event.capture, cudaErrorCapturedEvent);
  return refuse_during_capture();
}

cudaError_t check_readable(const Stream& stream) {
  if (stream.capture) return invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported);
  return refuse_during_capture();
}

}  // namespace

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  *handle = &new_stream(lock, priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned) { return cudaStreamCreateWithPriority(handle, 0, 0); }
cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithPriority(handle, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  *priority = stream_of(lock, handle).priority;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamQuery_v3020);
  Lock lock = lock_streams();
  Stream& stream = stream_of(lock, handle);
  VGPU_TRY(check_readable(stream));
  wait_for_launches(lock, stream);
  return stream.unscheduled.empty() && stream.tail <= now() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020);
  Lock lock = lock_streams();
  Stream& stream = stream_of(lock, handle);
  VGPU_TRY(check_readable(stream));
  wait_for(lock, record_mark(lock, stream));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020);
  Lock lock = lock_streams();
  context(current_device());
  VGPU_TRY(refuse_during_capture());
  wait_for_device(lock, current_device());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  Stream& stream = stream_of(lock, handle);
  if (event->capture && !event->capture->streams.empty()) join_capture(stream, event->capture);
  else if (event->mark && !stream.capture) enqueue(lock, stream, {.kind = Op::kWait, .mark = event->mark});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  VGPU_ENTER();
  context(current_device());
  *event = new CUevent_st{current_device(), !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  VGPU_ENTER();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  Stream& stream = stream_of(lock, handle);
  if (stream.device != event->device) return fail(cudaErrorInvalidResourceHandle);
  event->capture = stream.capture;
  event->mark = stream.capture ? nullptr : record_mark(lock, stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) { return cudaEventRecord(event, handle); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaEventQuery_v3020);
  Lock lock = lock_streams();
  VGPU_TRY(check_readable(*event));
  return !event->mark || event->mark->complete() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaEventSynchronize_v3020);
  Lock lock = lock_streams();
  VGPU_TRY(check_readable(*event));
  if (event->mark) wait_for(lock, event->mark);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  VGPU_ENTER();
  Lock lock = lock_streams();
  if (!start->mark || !end->mark || !start->timing || !end->timing || start->device != end->device)
    return fail(cudaErrorInvalidResourceHandle);
  if (!start->mark->complete() || !end->mark->complete()) return cudaErrorNotReady;
  *ms = (*end->mark->at - *start->mark->at) / 1e6;
  return cudaSuccess;
}
