#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <type_traits>
#include <utility>

namespace zeropar::detail::cpu {

/// Runs tasks in order on a thread of its own. Tasks are stored in a fixed ring, so pushing
/// allocates nothing. After a task throws, the rest are dropped and every wait rethrows.
class TaskQueue {
 public:
  TaskQueue() : thread_([this] { serve(); }) {}
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;

  ~TaskQueue() {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    pushed_one_.notify_one();
    thread_.join();
  }

  template <class Task>
  void push(const Task& task) {
    static_assert(sizeof(Task) <= Slot::capacity && std::is_trivially_destructible_v<Task>,
                  "zeropar: work for a stream must be a small struct of plain values");
    std::unique_lock lock(mutex_);
    finished_one_.wait(lock, [&] { return pushed_ - finished_ < slots_.size(); });
    Slot& slot = slots_[pushed_++ % slots_.size()];
    new (slot.storage) Task(task);
    slot.call = [](const void* stored) { (*static_cast<const Task*>(stored))(); };
    lock.unlock();
    pushed_one_.notify_one();
  }

  /// How many tasks have been pushed. Only for the pushing thread.
  std::uint64_t pushed() const { return pushed_; }

  void wait_for(std::uint64_t tasks) {
    std::unique_lock lock(mutex_);
    finished_one_.wait(lock, [&] { return finished_ >= tasks; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct Slot {
    static constexpr std::size_t capacity = 576;
    alignas(std::max_align_t) std::byte storage[capacity];
    void (*call)(const void*);
  };

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      pushed_one_.wait(lock, [&] { return closing_ || finished_ < pushed_; });
      if (finished_ == pushed_) return;
      std::exception_ptr error = error_;
      const Slot& slot = slots_[finished_ % slots_.size()];
      lock.unlock();
      try {
        if (!error) slot.call(slot.storage);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      error_ = std::move(error);
      ++finished_;
      finished_one_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable pushed_one_, finished_one_;
  std::array<Slot, 128> slots_{};
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  std::exception_ptr error_;
  bool closing_ = false;
  std::thread thread_;  // last: it starts at once
};

}  // namespace zeropar::detail::cpu
