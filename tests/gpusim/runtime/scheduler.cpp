// Decides which stream advances, and when. Races are found from the clocks whatever the order; the
// order only decides what wrong result a program gets from host memory that it touched too early.
#include <algorithm>
#include <thread>

#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

MarkerPtr Machine::submit(const StreamPtr& stream, const Work& work, std::vector<MarkerPtr> after) {
  if (stream->capture) {
    capture_work(*stream, work);
    return nullptr;
  }
  await_room(*stream);
  if (stream->is_legacy) {
    forbid_legacy_stream_during_capture(stream->device);
    for (const auto& [handle, other] : streams) {
      if (other->is_blocking && other->device == stream->device) after.push_back(other->tail);
    }
  } else if (const StreamPtr& legacy = devices[stream->device].legacy_stream;
             legacy && stream->is_blocking) {
    after.push_back(legacy->tail);
  }
  std::erase(after, nullptr);

  const MarkerPtr done = stream->tail = tails_[stream->device][stream->id] =
      std::make_shared<Marker>();
  if (stream->queue.empty()) {
    const auto position = static_cast<std::ptrdiff_t>(random() % (busy_streams_.size() + 1));
    busy_streams_.insert(busy_streams_.begin() + position, stream);
  }
  stream->queue.push_back({work.name, work.issue ? work.issue() : Step{}, std::move(after),
                           host_clock_, done, nullptr});
  start_background_thread();

  // Odd seeds defer everything for as long as possible. Even ones run some work, or all, at once.
  if (settings.runs_unasked && settings.seed % 2 == 0) {
    while ((settings.seed % 4 == 0 || random() % 2 == 0) && run_one()) continue;
  }
  return done;
}

void Machine::await_room(const Stream& stream) {
  if (!is_full(stream)) return;
  ++blocked_launches;
  try {
    wait_until([&] { return !is_full(stream); });
  } catch (...) {
    --blocked_launches;
    throw;
  }
  --blocked_launches;
}

bool Machine::try_to_finish(Stream& stream) {
  Stream::Operation& operation = stream.queue.front();
  if (!operation.stamp) {
    if (!std::ranges::all_of(operation.after, &Marker::complete)) return false;
    for (const MarkerPtr& marker : operation.after) stream.clock.join(marker->clock);
    stream.clock.join(*operation.host_clock);
    operation.stamp =
        std::make_shared<Stamp>(stream.id, stream.clock.advance(stream.id), operation.name);
  }
  Device& device = devices[stream.device];
  if (operation.step && device.poison == cudaSuccess) {
    try {
      Execution execution{Access(memory, device.peers | 1ULL << stream.device), operation.stamp,
                          stream.clock};
      const bool finished = operation.step(execution);
      execution.commit();
      if (!finished) return false;
    } catch (const Violation& violation) {
      record_fault(text(operation.name, " on stream ", stream.id, " of device ", stream.device,
                        ": ", violation.what()));
      device.poison = cudaErrorLaunchFailure;
    }
  }
  *operation.done = {true, stream.clock, steady_clock::now()};
  stream.queue.pop_front();
  ++finished_operations_;
  return true;
}

bool Machine::run_one() {
  // Long stretches of one order let a stream run far ahead of another.
  if (random() % 16 == 0) std::ranges::shuffle(busy_streams_, random);
  for (auto stream = busy_streams_.begin(); stream != busy_streams_.end(); ++stream) {
    if (!try_to_finish(**stream)) continue;
    if ((*stream)->queue.empty()) busy_streams_.erase(stream);
    return true;
  }
  return false;
}

void Machine::pause() {
  mutex.unlock();
  std::this_thread::sleep_for(50us);
  mutex.lock();
}

bool Machine::poll(const MarkerPtr& marker) {
  ++counters.host_queries;
  if (!marker) return true;
  // Often too little to finish, so that callers see both answers.
  for (std::uint64_t steps = random() % 2 == 0 ? 1 : 256; steps > 0 && !marker->complete; --steps) {
    if (run_one()) continue;
    pause();
    break;
  }
  if (marker->complete) inform_host(marker->clock);
  return marker->complete;
}

void Machine::wait_until(const std::function<bool()>& done) {
  std::uint64_t seen = finished_operations_;
  auto idle_since = steady_clock::now();
  while (!done()) {
    if (!run_one()) pause();
    if (std::exchange(seen, finished_operations_) != finished_operations_)
      idle_since = steady_clock::now();
    if (steady_clock::now() - idle_since <= std::chrono::milliseconds(settings.stall_ms)) continue;
    std::string stuck;
    for (const StreamPtr& stream : busy_streams_) {
      stuck += text("; stream ", stream->id, " of device ", stream->device, " is at ",
                    stream->queue.front().name);
    }
    reject("deadlock: nothing has advanced for ", settings.stall_ms, " ms", stuck);
  }
}

void Machine::wait_for(const MarkerPtr& marker) {
  ++counters.host_synchronizations;
  if (!marker) return;
  wait_until([&] { return marker->complete; });
  inform_host(marker->clock);
}

Clock Machine::drain(int device) {
  ++counters.host_synchronizations;
  Clock reached;
  const auto tails = tails_[device];  // other threads may issue more while this one waits
  for (const auto& [id, marker] : tails) {
    wait_until([&waited = *marker] { return waited.complete; });
    reached.join(marker->clock);
  }
  std::erase_if(tails_[device], [&](const auto& tail) {
    return tail.second->complete &&
           host_clock_->at(tail.first) >= tail.second->clock.at(tail.first);
  });
  return reached;
}

void Machine::inform_host(const Clock& clock) {
  auto joined = std::make_shared<Clock>(*host_clock_);
  joined->join(clock);
  host_clock_ = std::move(joined);
}

void Machine::start_background_thread() {
  if (std::exchange(has_background_thread_, true)) return;
  std::thread([this] {
    for (std::uint64_t seen = 0;;) {
      std::this_thread::sleep_for(100ms);
      const std::lock_guard lock(mutex);
      if (seen == finished_operations_) {
        // It stays for a moment after each operation, for the answer of a peer in another process.
        for (int idle = 0;
             idle < 100 && settings.runs_unasked && !exiting_ && !busy_streams_.empty(); pause()) {
          idle = run_one() ? 0 : idle + 1;
        }
      }
      seen = finished_operations_;
    }
  }).detach();
}

}  // namespace gpusim
