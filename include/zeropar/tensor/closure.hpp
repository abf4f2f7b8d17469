#pragma once

#include <memory_resource>
#include <new>
#include <utility>

#include "zeropar/core/memory.hpp"

namespace zeropar::detail {

/// A type-erased callable that takes a gradient, stored in pooled memory. A model has one callable
/// type for each operation and placement. This class instantiates two small functions per type,
/// whereas the standard wrappers instantiate dozens and take much longer to compile.
class Closure {
 public:
  Closure() = default;

  template <class Callable>
  Closure(std::pmr::memory_resource& objects, const Callable& callable)
      : objects_(&objects),
        callable_(static_cast<void*>(new (objects.allocate(sizeof(Callable), alignof(Callable)))
                                         Callable(callable))),
        call_([](void* erased, const Buffer& gradient) {
          (*static_cast<Callable*>(erased))(gradient);
        }),
        destroy_([](void* erased, std::pmr::memory_resource& from) {
          static_cast<Callable*>(erased)->~Callable();
          from.deallocate(erased, sizeof(Callable), alignof(Callable));
        }) {}

  Closure(Closure&& other) noexcept
      : objects_(other.objects_),
        callable_(std::exchange(other.callable_, nullptr)),
        call_(other.call_),
        destroy_(other.destroy_) {}
  Closure& operator=(Closure&&) = delete;
  ~Closure() {
    if (callable_ != nullptr) destroy_(callable_, *objects_);
  }

  void operator()(const Buffer& gradient) const { call_(callable_, gradient); }

 private:
  std::pmr::memory_resource* objects_ = nullptr;
  void* callable_ = nullptr;
  void (*call_)(void*, const Buffer&) = nullptr;
  void (*destroy_)(void*, std::pmr::memory_resource&) = nullptr;
};

}  // namespace zeropar::detail
