#pragma once

// The CPU back end, writing down each call that a rank's thread makes of it.

#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "zeropar/training.hpp"

namespace zp = zeropar;

struct Traced : zp::Cpu {
  static inline thread_local std::vector<std::string> calls;

  class Stream {
   public:
    Stream(Device& device, zp::detail::StreamRole role)
        : own_(std::make_unique<zp::Cpu::Stream>(device, role)),
          inner_(*own_),
          name_(role == zp::detail::StreamRole::side ? "side: " : "compute: ") {}

    template <class Kernel>
    void run(const Kernel& k) {
      std::string sizes;
      if constexpr (requires { k.count; }) sizes = zp::detail::concat(k.count);
      if constexpr (requires { k.bytes; }) sizes = zp::detail::concat(k.bytes);
      if constexpr (requires { k.arrays; }) sizes = zp::detail::concat(k.arrays.count);
      if constexpr (requires { k.transpose_a; }) {
        sizes = zp::detail::concat(k.m, k.transpose_a ? "t " : " ", k.n, k.transpose_b ? "t " : " ",
                                   k.k, k.accumulate ? " +" : "");
      }
      note(typeid(Kernel).name(), " ", sizes);
      inner_.run(k);
    }

    /// What a collective does inside is the same for any caller, and is left out.
    template <class Work>
    void compose(const Work& work) {
      inner_.compose([work](zp::Cpu::Stream& inner) {
        Stream silent(inner);
        work(silent);
      });
    }

    void upload(void* to, const void* from, zp::Index bytes) {
      note("upload ", bytes), inner_.upload(to, from, bytes);
    }
    void fetch(void* to, const void* from, zp::Index bytes) {
      note("fetch ", bytes), inner_.fetch(to, from, bytes);
    }
    void download(void* to, const void* from, zp::Index bytes) {
      note("download ", bytes), inner_.download(to, from, bytes);
    }
    void record(Event& event) { note("record"), inner_.record(event); }
    void wait(const Event& event) { note("wait"), inner_.wait(event); }
    void synchronize() { note("synchronize"), inner_.synchronize(); }

    template <class... Parts>
    void note(const Parts&... parts) const {
      if (own_) calls.push_back(zp::detail::concat(name_, parts...));
    }

   private:
    explicit Stream(zp::Cpu::Stream& inner) : inner_(inner) {}

    std::unique_ptr<zp::Cpu::Stream> own_;
    zp::Cpu::Stream& inner_;
    const char* name_ = "";
  };

  /// The calls of `action`, with its collectives.
  template <class Action>
  static std::vector<std::string> of(zp::Rank<Traced>& rank, const Action& action) {
    rank.observe_collectives([](const zp::Group& group, auto launch, Stream& stream) {
      for (const zp::Collective& call : launch)
        stream.note(call.kind, " over ", group.axis, " of ", call.count, " ", call.dtype);
    });
    calls.clear();
    action();
    return calls;
  }
};
