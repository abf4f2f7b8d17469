#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/comm/agreement.hpp"
#include "zeropar/comm/groups.hpp"
#include "zeropar/core/memory.hpp"

namespace zeropar {

/// One worker of a job: its position in the mesh, and its device, streams, memory and
/// communicators. A rank belongs to one thread, and must outlive every engine and tensor created on
/// it.
template <Backend B>
class Rank {
 public:
  using Stream = typename B::Stream;
  using Observer = std::function<void(const Group&, std::span<const Collective>, Stream&)>;

  /// All ranks of `world` must call this constructor together.
  Rank(const Mesh& mesh, typename B::Device& device, std::unique_ptr<Communicator<B>> world)
      : mesh_(mesh),
        device_(device),
        memory_({[&device](Index bytes) { return device.allocate(bytes); },
                 [&device](void* data, Index bytes) { device.release(data, bytes); },
                 [&device] { return device.describe(); }, device.capacity(),
                 detail::lazy_bytes_of(device)}),
        world_(std::move(world)),
        stream_(device, detail::StreamRole::compute),
        side_stream_(device, detail::StreamRole::side),
        groups_(agreed_mesh(), *world_),
        gpu_bytes_(smallest_gpu()),
        groups_overlap_(all_order_launches()) {}

  const Mesh& mesh() const { return mesh_; }
  int index() const { return world_->rank(); }
  int index(Axis axis) const { return mesh_.index(index(), axis); }
  int size(Axis axis) const { return mesh_.size(axis); }

  /// Returns this rank's range of `total` items that are split evenly along `axis`.
  Range share(Axis axis, Index total) const { return share_of(total, size(axis), index(axis)); }

  typename B::Device& device() { return device_; }
  /// Returns the memory of the job's smallest GPU, or 0 on the CPU. All ranks get the same number.
  Index gpu_bytes() const { return gpu_bytes_; }
  MemoryPool& memory() { return memory_; }
  Stream& stream() { return stream_; }
  Stream& side_stream() { return side_stream_; }

  detail::Groups<B>& groups() { return groups_; }

  /// Returns whether the collectives of different groups may run concurrently. All ranks get the
  /// same answer.
  bool groups_overlap() const { return groups_overlap_; }

  /// Returns whether the rank was created by `attach` on the caller's NCCL communicator.
  bool is_attached() const { return world_->is_borrowed(); }

  /// Describes the transport, such as "threads", "MPI" or "NCCL 2.28.9, groups overlap".
  std::string describe_transport() const { return world_->describe(groups_overlap_); }

  /// Returns 0, 1, 2 and so on. Use it to number objects that every rank creates in the same order.
  std::uint64_t next_ordinal() { return ordinals_++; }

  /// Issues `calls` to `group` as one launch. In a group of one rank they are plain copies.
  ///
  /// A rank's collectives start in the order of issue, whatever their stream and group. All members
  /// issue a collective at the same point of the program, so they cannot deadlock. A collective
  /// also waits for the previous one in its group to finish. Unless `groups_overlap()`, it waits
  /// for the previous one in any group.
  void communicate(const Group& group, std::span<const Collective> calls, Stream& stream) {
    if (calls.empty()) return;
    if (group.size() == 1) {
      for (const Collective& call : calls) {
        if (call.to == call.from) continue;
        stream.run(detail::kernels::Copy{call.to, call.from, call.count * size_of(call.dtype)});
      }
      return;
    }
    Chain& chain = chain_of(group);
    if (chain.stream != nullptr && chain.stream != &stream) stream.wait(chain.end);
    if (observer_) observer_(group, calls, stream);
    const detail::ScopedSpan span(stream, [&] { return describe_launch(group, calls); });
    groups_.communicator(group).run(calls, stream);
    stream.record(chain.end);
    chain.stream = &stream;
  }

  void communicate(const Group& group, const Collective& call) {
    communicate(group, {&call, 1}, stream_);
  }
  void communicate(Axis axis, const Collective& call) { communicate(groups_.along(axis), call); }

  /// Gathers `count` numbers from each member into `all`. `mine` is on the device, and `all` is on
  /// the host. It waits for the compute stream.
  void gather_counts(const Group& group, const Index* mine, Index count, Index* all,
                     const char* subject) {
    const Buffer gathered = memory_.allocate<Index>(count * group.size(), Use::buffers);
    // A gather copies bits, whatever their dtype.
    communicate(group, {Collective::Kind::all_gather, gathered.data(), mine, 2 * count, DType::fp32,
                        subject});
    stream_.download(all, gathered.data(), count * group.size() * bytes_of<Index>);
    stream_.synchronize();
  }

  /// Gathers one host number from each member, and resizes `all` to fit.
  void gather_counts(const Group& group, Index mine, std::vector<Index>& all, const char* subject) {
    const Buffer staged = memory_.allocate<Index>(1, Use::buffers);
    stream_.upload(staged.data(), &mine, bytes_of<Index>);
    all.resize(group.members.size());
    gather_counts(group, staged.data<Index>(), 1, all.data(), subject);
    if constexpr (detail::DryBackend<B>) all.assign(all.size(), mine);
  }

  /// Throws on every rank unless all pass the same statements. It leaves the streams idle.
  void require_agreement(const detail::Agreement& statements) {
    synchronize();
    statements.require_of(*world_, memory_, stream_);
  }

  /// Returns, on every rank, the text of the lowest rank that passes a non-empty one, or an empty
  /// string if none does. It is collective, and leaves the streams idle.
  std::string first_text(std::string mine, const char* subject) {
    synchronize();
    const auto length = static_cast<Index>(mine.size());
    std::vector<Index> lengths(detail::to_size(mesh_.size()));
    detail::gather_bytes(*world_, memory_, stream_, &length, bytes_of<Index>, lengths.data(),
                         subject);
    if constexpr (detail::DryBackend<B>) lengths[detail::to_size(index())] = length;
    const auto first = std::find_if(lengths.begin(), lengths.end(), [](Index n) { return n > 0; });
    if (first == lengths.end()) return {};
    const Index slot = detail::round_up(*first, 4);
    mine.resize(detail::to_size(slot));
    std::string all(mine.size() * lengths.size(), '\0');
    detail::gather_bytes(*world_, memory_, stream_, mine.data(), slot, all.data(), subject);
    if constexpr (detail::DryBackend<B>)
      all.replace(mine.size() * detail::to_size(index()), mine.size(), mine);
    return all.substr(detail::to_size(slot * (first - lengths.begin())), detail::to_size(*first));
  }

  /// Runs `work`, which must not call any collective. If it throws on any rank, all ranks throw
  /// that error, and the job can continue.
  template <class Work>
  void all_or_none(const char* subject, const Work& work) {
    std::string error;
    try {
      work();
    } catch (const std::exception& cause) {
      error = *cause.what() != '\0' ? cause.what() : subject;
    }
    error = first_text(error, subject);
    if (!error.empty()) throw Error(error);
  }

  /// Installs `observer`, which is called just before each launch that involves other ranks.
  void observe_collectives(Observer observer) { observer_ = std::move(observer); }

  void synchronize() {
    stream_.synchronize();
    side_stream_.synchronize();
  }

  /// Waits for both streams so that their buffers can be freed. It is meant for destructors: an
  /// error aborts the job instead of being thrown.
  void drain() noexcept {
    for (Stream* stream : {&stream_, &side_stream_}) {
      try {
        stream->synchronize();
      } catch (...) {
        abort(std::current_exception());
      }
    }
  }

  /// Returns why `capture` cannot work on this rank, or null if it can.
  const char* why_not_capturable() const {
    return detail::GraphBackend<B> ? world_->why_not_capturable() : "this back end has no graphs";
  }

  /// Records what `work` issues as a graph, and returns a function that replays it. The compute
  /// stream must have waited for the side stream, both before `work` and at its end.
  template <class Work>
  std::function<void()> capture([[maybe_unused]] const Work& work) {
    if constexpr (detail::GraphBackend<B>) {
      // An event cannot cross the edge of a capture, and with the streams joined none needs to.
      forget_chains();
      auto graph = std::make_shared<typename B::Graph>(stream_.capture(work));
      forget_chains();
      return [this, graph] { stream_.replay(*graph); };
    } else {
      detail::fail(why_not_capturable());
    }
  }

  /// Fails the job on all ranks with the error `cause`.
  void abort(const std::exception_ptr& cause) noexcept { world_->abort(cause); }

 private:
  /// Launches that run one after another.
  struct Chain {
    explicit Chain(typename B::Device& device) : end(device) {}

    typename B::Event end;
    const Stream* stream = nullptr;  // of the latest launch
  };

  Chain& chain_of(const Group& group) {
    const std::size_t index = groups_overlap_ ? group.id : 0;
    while (chains_.size() <= index) chains_.emplace_back(device_);
    return chains_[index];
  }

  void forget_chains() {
    for (Chain& chain : chains_) chain.stream = nullptr;
  }

  /// Processes can differ in their environment, their driver and what they did before the job.
  bool all_order_launches() {
    if constexpr (B::is_host || detail::DryBackend<B>) {
      return world_->orders_launches();
    } else {
      if (world_->size() == 1) return false;
      const std::int32_t mine = world_->orders_launches() ? 1 : 0;
      std::vector<std::int32_t> all(detail::to_size(world_->size()));
      detail::gather_bytes(*world_, memory_, stream_, &mine, bytes_of<std::int32_t>, all.data(),
                           "the job's launch order");
      return std::count(all.begin(), all.end(), 0) == 0;
    }
  }

  static std::string describe_launch(const Group& group, std::span<const Collective> calls) {
    if constexpr (detail::DryBackend<B>) return {};
    return detail::concat(group.axis, ": ", calls.front(), calls.size() > 1 ? ", and more" : "");
  }

  const Mesh& agreed_mesh() {
    detail::Agreement statements;
    const auto& [a, b, c, d] = mesh_.order;
    statements.state("the mesh ", mesh_, " in the order ", a, ",", b, ",", c, ",", d);
    require_agreement(statements);
    mesh_.require_size(world_->size());
    return mesh_;
  }

  Index smallest_gpu() {
    const Index own = detail::gpu_bytes_of<B>(device_);
    if (own == 0 || mesh_.size() == 1) return own;
    std::vector<Index> all(detail::to_size(mesh_.size()));
    detail::gather_bytes(*world_, memory_, stream_, &own, bytes_of<Index>, all.data(),
                         "the GPUs' memory");
    return detail::DryBackend<B> ? own : std::ranges::min(all);
  }

  Mesh mesh_;
  typename B::Device& device_;
  MemoryPool memory_;
  std::unique_ptr<Communicator<B>> world_;

  Stream stream_, side_stream_;
  std::deque<Chain> chains_;  // one for each group, or one for all
  std::uint64_t ordinals_ = 0;
  Observer observer_;
  detail::Groups<B> groups_;
  Index gpu_bytes_;
  bool groups_overlap_;
};

}  // namespace zeropar
