// What the rest of the stand-in tells CUPTI's activity API, so that torch.profiler gets calls, kernels and copies.
#pragma once

#include <cupti_runtime_cbid.h>

#include "streams.h"

namespace vgpu {

// Lives for the length of one runtime call. The operations that it queues carry its correlation id.
class TracedCall {
 public:
  explicit TracedCall(CUpti_runtime_api_trace_cbid id);
  ~TracedCall();

 private:
  const CUpti_runtime_api_trace_cbid id_;
  Ns start_ = 0;  // 0 if it is not recorded
};

uint32_t current_correlation();  // 0 outside a recorded call
void trace_op(const Stream& stream, const Op& op, Ns start, Ns end);

}  // namespace vgpu
