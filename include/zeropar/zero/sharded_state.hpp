#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/zero/stages.hpp"

namespace zeropar::detail {

/// One rank's weights, gradients and master weights, read and written by parameter. Writing never
/// holds more than a small chunk beyond the rank's own share.
template <Backend B>
class ShardedState {
 public:
  /// It leaves room for an optimizer of `states` floats per element.
  ShardedState(Rank<B>& rank, const std::deque<ParameterRecord>& parameters, StageChoice<B> choice,
               const ZeroOptions& options, int states)
      : rank_(rank),
        options_(applicable(options, choice.stage, rank)),
        sharding_(Sharding::of(rank, choice.stage, options)),
        expert_sharding_(sharding_.for_experts(rank)),
        // With one shard every stage holds everything, and stage 0 does so with no copies.
        stage_(sharding_.shards.size() == 1 && !options_.offload_parameters &&
                       !options_.offload_gradients && !choice.borrows
                   ? choose_stage<B, 0>()
                   : choice),
        partition_(parameters, rank.size(Axis::tp), sharding_, expert_sharding_, stage_.stage,
                   options_) {
    require(!choice.borrows || options_.offload_paths.optimizer.empty(),
            "an optimizer whose weights are the caller's cannot keep its state on a disk; use "
            "stage 3, or host memory");
    if (offloads() && rank.gpu_bytes() > 0) host_.emplace(rank, options_.pin_memory);
    require_room(states);
    storage_ = stage_.make(setup());
    for (const Flat& flat : partition_.flats()) {
      masters_.push_back(has_own_master(flat)
                             ? setup().allocate(flat.owned.size(), DType::fp32, Use::optimizer,
                                                tier_of(options_, Use::optimizer))
                             : Held{});
    }
  }

  ZeroSetup<B> setup() {
    return {rank_, partition_, sharding_, expert_sharding_, options_, host_ ? &*host_ : nullptr,
            files_};
  }
  const Partition& partition() const { return partition_; }
  Storage& storage() const { return *storage_; }
  bool offloads() const { return detail::offloads(options_); }
  bool uses_disk() const {
    const OffloadPaths& paths = options_.offload_paths;
    return !paths.optimizer.empty() || !paths.parameters.empty() || !paths.gradients.empty();
  }
  Tier tier_of_weights(const Flat& flat) const {
    return flat.gathered ? tier_of(options_, Use::parameters) : Tier::device;
  }

  /// The owned range at its best precision. These are the weights themselves if they are frozen,
  /// or in fp32 and where the update runs.
  Held master(const Flat& flat) const {
    return masters_[flat.index] ? masters_[flat.index] : storage_->owned_weights(flat);
  }
  bool has_own_master(const Flat& flat) const {
    return flat.trainable && (flat.dtype != DType::fp32 ||
                              tier_of_weights(flat) != tier_of(options_, Use::optimizer));
  }

  /// An update that throws, as on a failing disk, leaves some state a step ahead of the rest.
  template <class Update>
  void update_whole(const Update& update) {
    require_whole();
    is_torn_ = true;
    update();
    is_torn_ = false;
  }
  void require_whole() const {
    require(!is_torn_,
            "an update failed halfway, so the state is of no one step; make a new engine, and load "
            "a checkpoint");
    require_loaded();
  }

  /// From here until `end_loading`, the weights can be written but not used.
  void begin_loading() { loaded_.emplace(); }
  bool is_loading() const { return loaded_.has_value(); }

  /// Gives its initial values to each of the records that has not been written. Collective.
  void end_loading(const std::deque<ParameterRecord>& records, std::uint64_t seed) {
    for (const ParameterRecord& record : records) {
      if (!loaded_ || !loaded_->contains(record.index)) initialize(record, seed);
    }
    loaded_.reset();
    publish();
  }

  void require_loaded() const {
    require(!is_loading(),
            "EngineOptions awaits weights; call finish_loading once they are loaded");
  }

  /// Refuses at once what would otherwise fill the machine buffer by buffer. The optimizer keeps
  /// `states` floats per element.
  void require_room(int states) const {
    MemoryUsage on_device;
    MemoryUsage on_host;
    const auto count = [&](Use use, Index bytes, Tier tier) {
      if (tier == Tier::disk) return;  // It answers for itself, when the room is reserved.
      MemoryUsage& usage = tier == Tier::host ? on_host : on_device;
      usage[use] += bytes;
      usage.total += bytes;
    };
    for (const Flat& flat : partition_.flats()) {
      const Index owned = flat.owned.size();
      count(Use::parameters, (flat.gathered ? owned : flat.size) * size_of(flat.dtype),
            tier_of_weights(flat));
      if (!flat.trainable) continue;
      count(Use::gradients,
            (stage_.stage >= 2 ? owned : flat.size) * size_of(options_.gradient_dtype),
            tier_of(options_, Use::gradients));
      const Index master = has_own_master(flat) ? bytes_of<float> : 0;
      count(Use::optimizer, owned * ((states * size_of(options_.state_dtype)) + master),
            tier_of(options_, Use::optimizer));
    }
    const auto require_within = [&](const MemoryUsage& usage, const auto& device) {
      require(usage.total <= device.capacity(), "the model's state needs ", usage.total >> 20,
              " MiB per rank at ZeRO stage ", stage_.stage, " on the mesh ", rank_.mesh(),
              ", which is more than ", device.describe(), " has: ", usage,
              "; use a higher stage or more devices");
    };
    require_within(on_device, rank_.device());
    if (host_) require_within(on_host, host_->cpu());
  }

  void initialize(const ParameterRecord& record, std::uint64_t seed) {
    write(record, {}, [&](float* to, Range local) {
      rank_.stream().run(kernels::Initialize{to, local.size(), local.begin, record.shard_map(),
                                             seed, hash_name(record.name), record.init.distribution,
                                             record.init.scale});
    });
  }

  /// `read(first, count, to)` gives elements of the whole parameter. Only owned ones are asked for.
  /// They become its weights, or its part of `states`, an array of its flat buffer.
  template <class Read>
  void load(const ParameterRecord& record, const Read& read, const Held& states = {}) {
    std::vector<float> staging;
    has_loaded_ = true;
    write(record, states, [&](float* to, Range local) {
      if (!B::is_host) staging.resize(to_size(local.size()));
      record.shard_map().for_each_run(local, [&](Index at, Index global, Index count) {
        read(global, count, (B::is_host ? to : staging.data()) + (at - local.begin));
      });
      if (!B::is_host) rank_.stream().upload(to, staging.data(), local.size() * bytes_of<float>);
    });
  }

  /// The same from this rank's whole tp shard, in fp32 on the device.
  void copy_in(const ParameterRecord& record, const float* shard, const Held& states = {}) {
    has_loaded_ = true;
    write(record, states, [&](float* to, Range local) {
      rank_.stream().run(kernels::Copy{to, shard + local.begin, local.size() * bytes_of<float>});
    });
  }

  bool has_loaded() const { return has_loaded_; }

  /// Shares what `initialize` and `load` wrote: one flat buffer, or all. Collective.
  void publish(const Flat* only = nullptr) {
    for (const Flat& flat : partition_.flats()) {
      if (only == nullptr || only == &flat) storage_->publish(flat);
    }
    storage_->await_published();
  }

  /// Issues `to[offset, offset + count) = wide`, where `wide` is on the device.
  void store(const Held& to, Index offset, const float* wide, Index count) {
    typename B::Stream& stream = rank_.stream();
    if (to.tier == Tier::device)
      return convert(stream, to.at(offset), to.dtype, wide, DType::fp32, count);
    const Buffer narrow = rank_.memory().allocate(count * size_of(to.dtype), Use::buffers);
    convert(stream, narrow.data(), to.dtype, wide, DType::fp32, count);
    setup().save(to.from(offset), narrow.data(), count);
  }

  /// The whole parameter at its best precision, on every rank. Collective.
  HostTensor<float> weights(const ParameterRecord& record) {
    return assemble(record, record.held ? master(partition_.flat_of(record)) : Held{});
  }

  /// As backward left it, so with the loss scale.
  HostTensor<float> gradient(const ParameterRecord& record) {
    require(record.trainable, "the parameter ", record.name, " is frozen and has no gradient");
    return assemble(record,
                    record.held ? storage_->stored_gradients(partition_.flat_of(record)) : Held{});
  }

 private:
  static constexpr Index chunk = Index{1} << 20;

  static ZeroOptions applicable(ZeroOptions options, int stage, const Rank<B>& rank) {
    validate(options, stage);
    const bool on_cpu = rank.gpu_bytes() == 0;
    if (on_cpu) {
      options.offload_optimizer = !options.offload_paths.optimizer.empty();
      options.offload_parameters = !options.offload_paths.parameters.empty();
      options.offload_gradients = !options.offload_paths.gradients.empty();
    }
    // Beside the kernels of a host's other communicator, ours could deadlock.
    options.overlap = options.overlap.value_or(!on_cpu && !rank.is_attached());
    return options;
  }

  /// `fill(to, local)` issues the fp32 values of a range of the parameter's tp shard.
  template <class Fill>
  void write(const ParameterRecord& record, const Held& states, const Fill& fill) {
    if (!record.held) return;
    const OwnedPiece piece = partition_.owned_piece(record);
    const Held best = states ? states : master(piece.flat);
    const bool in_place = best.dtype == DType::fp32 && best.tier == Tier::device;
    // The chunks after the first would show a dry run nothing new.
    const Index end = DryBackend<B> ? std::min(chunk, piece.local.size()) : piece.local.size();
    for (Index done = 0; done < end; done += chunk) {
      const Index count = std::min(chunk, piece.local.size() - done);
      const Index offset = piece.offset + done;
      const Buffer wide = in_place ? best.buffer.at(offset * bytes_of<float>)
                                   : rank_.memory().template allocate<float>(count, Use::buffers);
      fill(wide.data<float>(), Range{piece.local.begin + done, piece.local.begin + done + count});
      store(best, offset, wide.data<float>(), count);
      if (!states && has_own_master(piece.flat)) {
        store(storage_->owned_weights(piece.flat), offset, wide.data<float>(), count);
      }
    }
    if (offloads()) rank_.stream().synchronize();
    if (!states && loaded_) loaded_->insert(record.index);
  }

  /// Each owner puts its piece into a tensor of -0, the one value that no sum is changed by.
  HostTensor<float> assemble(const ParameterRecord& record, const Held& owned) {
    require_whole();
    HostTensor<float> result(record.shape);
    const Buffer whole = rank_.memory().template allocate<float>(result.size(), Use::buffers);
    auto* sum = whole.data<float>();
    typename B::Stream& stream = rank_.stream();
    stream.run(kernels::Fill{sum, result.size(), -0.0F});
    const Collective add{Collective::Kind::all_reduce, sum, sum, result.size(), DType::fp32,
                         record.name.c_str()};
    if (record.held && record.stages.front() == rank_.index(Axis::pp)) {
      const OwnedPiece piece = partition_.owned_piece(record);
      const Held mine = setup().on_device(owned.from(piece.offset), piece.local.size());
      record.shard_map().for_each_run(piece.local, [&](Index at, Index global, Index count) {
        convert(stream, sum + global, DType::fp32, mine.at(at - piece.local.begin), mine.dtype,
                count);
      });
      rank_.communicate(piece.flat.sharding->shards, add);
      if (piece.flat.split) rank_.communicate(Axis::tp, add);
    }
    if (record.expert_rank) rank_.communicate(rank_.groups().experts(), add);
    rank_.communicate(Axis::pp, add);
    stream.download(result.data(), sum, result.size() * bytes_of<float>);
    stream.synchronize();
    return result;
  }

  Rank<B>& rank_;
  ZeroOptions options_;
  Sharding sharding_, expert_sharding_;
  StageChoice<B> stage_;
  Partition partition_;
  std::optional<HostSide<B>> host_;
  OffloadFiles files_;
  std::unique_ptr<Storage> storage_;
  std::vector<Held> masters_;            // by flat; empty where the weights serve
  std::optional<std::set<int>> loaded_;  // the records' indices, while loading
  bool has_loaded_ = false, is_torn_ = false;
};

}  // namespace zeropar::detail
