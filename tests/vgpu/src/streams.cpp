#include "streams.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <vector>

#include "graphs.h"
#include "tracing.h"

namespace vgpu {
namespace {

// Never destroyed, as torch's threads and destructors call CUDA while the process exits.
struct Engine {
  std::mutex mutex;
  std::condition_variable progress;
  std::vector<Stream*> streams, stalled;
  Stream* defaults[kMaxDevices] = {};
};

Engine& engine() {
  static auto* once = new Engine;
  return *once;
}

void account(const Stream& stream, Activity activity, Ns start, Ns end) {
  log_activity(physical(stream.device), stream.id, activity, start, end);
  if (activity != Activity::copy) device(physical(stream.device)).add_busy(start, end);
}

// Gives the operation's end, unless that depends on something that is not scheduled yet.
std::optional<Ns> schedule(Stream& stream, Op& op) {
  Ns start = std::max(stream.tail, op.queued_at);
  Tenant& tenant = context(stream.device);
  switch (op.kind) {
    case Op::kRecord:
      return op.mark->at = start;
    case Op::kWait:
      return op.mark->at ? std::optional(std::max(start, *op.mark->at)) : std::nullopt;
    case Op::kWork:
      if (op.activity == Activity::compute) start = device(physical(stream.device)).reserve(tenant, start, op.cost);
      if (op.effect) op.effect();
      account(stream, op.activity, start, start + op.cost);
      trace_op(stream, op, start, start + op.cost);
      return start + op.cost;
    case Op::kCollective:
      const std::optional<Meeting> meeting = op.attendance(start);
      tenant.waiting_since = meeting ? 0 : start;
      if (!meeting) return std::nullopt;
      if (start <= now() + 200'000'000) tenant.waiting_until = meeting->all_arrived;
      account(stream, Activity::peer_wait, start, meeting->all_arrived);
      account(stream, Activity::transfer, meeting->all_arrived, meeting->end);
      trace_op(stream, op, start, meeting->end);
      return meeting->end;
  }
  return std::nullopt;
}

bool advance(Stream& stream) {
  const size_t before = stream.unscheduled.size();
  while (!stream.unscheduled.empty()) {
    const std::optional<Ns> end = schedule(stream, stream.unscheduled.front());
    if (!end) break;
    stream.ends.push_back(stream.tail = *end);
    stream.unscheduled.pop_front();
  }
  return stream.unscheduled.size() < before;
}

void advance_stalled() {
  auto& stalled = engine().stalled;
  for (bool moved = true; moved;) {
    moved = false;
    for (Stream* stream : stalled) moved |= advance(*stream);
    std::erase_if(stalled, [](Stream* stream) { return stream->unscheduled.empty(); });
    if (moved) engine().progress.notify_all();
  }
}

// The device's own thread: it carries on with stalled streams whatever the host is doing.
void follow_peers() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "vgpu");
  while (true) {
    const uint32_t seen = bell_count();
    if (Lock lock = lock_streams(); true) advance_stalled();
    wait_for_bell(seen);
  }
}

void wait_for_progress(Lock& lock) {
  if (settings().spin) pause_unlocked(lock, now() + 50'000);
  else engine().progress.wait(lock);
}

void wait_for_room(Lock& lock, Stream& stream) {
  while (true) {
    for (const Ns moment = now(); !stream.ends.empty() && stream.ends.front() <= moment;) stream.ends.pop_front();
    if (stream.ends.size() + stream.unscheduled.size() < settings().queue_depth) return;
    if (stream.ends.empty()) wait_for_progress(lock);
    else pause_unlocked(lock, stream.ends.front());
  }
}

}  // namespace

void pause_unlocked(Lock& lock, Ns moment) {
  lock.unlock();
  pause_until(moment);
  lock.lock();
}

Lock lock_streams() { return Lock(engine().mutex); }

Stream& new_stream(Lock&, int priority) {
  context(current_device());
  auto& streams = engine().streams;
  streams.push_back(new Stream{.device = current_device(), .id = int(streams.size()), .priority = priority});
  return *streams.back();
}

Stream& stream_of(Lock& lock, cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return *handle;
  Stream*& stream = engine().defaults[current_device()];
  return *(stream = stream ? stream : &new_stream(lock, 0));
}

cudaError_t enqueue(Lock& lock, Stream& stream, Op op) {
  if (stream.capture) return add_to_capture(stream, std::move(op));
  ++stream.launching;
  wait_for_room(lock, stream);
  --stream.launching;
  op.queued_at = stream.latest_queued = now(), op.correlation = current_correlation();
  if (op.launch) op.attendance = op.launch();
  stream.unscheduled.push_back(std::move(op));
  if (stream.unscheduled.size() > 1) return cudaSuccess;
  advance(stream);
  if (!stream.unscheduled.empty()) {
    engine().stalled.push_back(&stream);
    [[maybe_unused]] static const bool started = (std::thread(follow_peers).detach(), true);
  }
  return cudaSuccess;
}

void wait_for_launches(Lock& lock, Stream& stream) {
  const Ns began = now();
  while (stream.launching && stream.latest_queued <= began) pause_unlocked(lock, now() + 50'000);
}

std::shared_ptr<Mark> record_mark(Lock& lock, Stream& stream) {
  auto mark = std::make_shared<Mark>();
  enqueue(lock, stream, {.kind = Op::kRecord, .mark = mark});
  return mark;
}

void wait_for(Lock& lock, std::shared_ptr<Mark> mark) {
  while (!mark->at) wait_for_progress(lock);
  pause_unlocked(lock, *mark->at);
}

void wait_for_device(Lock& lock, int ordinal) {
  std::vector<std::shared_ptr<Mark>> marks;
  for (Stream* stream : std::vector(engine().streams))
    if (stream->device == ordinal && !stream->capture && (!stream->unscheduled.empty() || stream->tail > now()))
      marks.push_back(record_mark(lock, *stream));
  for (auto& mark : marks) wait_for(lock, mark);
}

cudaError_t launch_kernel(cudaStream_t handle, const char* name, double cost_ns, std::function<void()> effect) {
  VGPU_ENTER();
  TracedCall call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);
  Lock lock = lock_streams();
  Stream& stream = stream_of(lock, handle);
  const Ns cost = cost_ns * settings().slowness[physical(stream.device)];
  VGPU_TRY(enqueue(lock, stream, {.kind = Op::kWork, .cost = cost, .effect = std::move(effect), .name = name}));
  return cudaSuccess;
}

}  // namespace vgpu
