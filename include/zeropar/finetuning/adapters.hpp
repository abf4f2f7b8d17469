#pragma once

// These functions merge LoRA adapters into the base weights, and initialise them from those
// weights. They work one layer at a time.

#include <array>
#include <cstring>
#include <string>
#include <string_view>

#include "zeropar/engine/sharded_model.hpp"
#include "zeropar/finetuning/top_singular.hpp"

namespace zeropar {
namespace detail {

/// sum += factor * a b, where `a` has few columns.
inline void add_product(HostTensor<float>& sum, float factor, const HostTensor<float>& a,
                        const HostTensor<float>& b) {
  const Index depth = a.shape()[1];
  const Index columns = b.shape()[1];
  std::vector<float> row(to_size(columns));
  for (Index r = 0, rows = a.shape()[0]; r < rows; ++r) {
    std::fill(row.begin(), row.end(), 0.0F);
    for (Index d = 0; d < depth; ++d) {
      const float weight = a[(r * depth) + d];
      for (Index c = 0; c < columns; ++c) row[to_size(c)] += weight * b[(d * columns) + c];
    }
    for (Index c = 0; c < columns; ++c) sum[(r * columns) + c] += factor * row[to_size(c)];
  }
}

/// weight += MoRA's whole map. Each output reads one row of the square, through one turned chunk.
inline void add_mora(HostTensor<float>& weight, const HostTensor<float>& square) {
  const Index in = weight.shape()[1];
  const Index side = square.shape()[0];
  const Index half = side / 2;
  const Index chunks = ceil_div(in, side);
  const std::vector<float> angles = RotaryTable{{.head_size = side}, chunks}();
  for (Index r = 0; r < weight.shape()[0]; ++r) {
    const Index first = r / side % chunks * side;
    const float* row = square.data() + (r % side * side);
    for (Index i = 0; i < half; ++i) {
      const float cosine = angles[to_size(first + i)];
      const float sine = angles[to_size(first + half + i)];
      weight[(r * in) + ((first + i) % in)] += (row[i] * cosine) + (row[half + i] * sine);
      weight[(r * in) + ((first + half + i) % in)] += (row[half + i] * cosine) - (row[i] * sine);
    }
  }
}

/// The second factor, times the mixer if there is one.
template <Backend B>
HostTensor<float> mixed_up(ShardedModel<B>& model, const Adapter& adapter) {
  HostTensor<float> up = model.weights(adapter.up->name);
  if (!adapter.mixer) return up;
  HostTensor<float> mixed(up.shape());
  add_product(mixed, 1.0F, up, model.weights(adapter.mixer->name));
  return mixed;
}

inline void require_own_weight(const AdaptedLayer& layer, const char* action) {
  require(!layer.weight->tied, "cannot ", action, " the adapter of ", layer.name, ", whose weight ",
          layer.weight->name, " other layers use too");
}

/// Whether the layer's weight can take its adapter in without changing another layer.
inline bool merges_in_place(const AdaptedLayer& layer) {
  const Parameter up = layer.adapter.up;
  return !layer.weight->tied || (up && up->tied_layers == layer.weight->tied_layers);
}

inline void require_bias_to_merge_into(const AdaptedLayer& layer) {
  require(!layer.adapter.up_bias || layer.bias, "cannot merge the adapter of ", layer.name,
          ", because it has a bias and the layer has none");
}

/// A parameter with the adapter of the first layer that `applies` added in.
template <Backend B, class Applies>
HostTensor<float> merged_for(ShardedModel<B>& model, std::string_view name,
                             const Applies& applies) {
  HostTensor<float> values = model.weights(name);
  for (const AdaptedLayer& layer : model.adapted_layers()) {
    const Adapter& adapter = layer.adapter;
    if (adapter.up_bias && layer.bias && layer.bias->name == name) {
      const HostTensor<float> added = model.weights(adapter.up_bias->name);
      for (Index i = 0; i < values.size(); ++i) values[i] += adapter.scale * added[i];
    }
    if (layer.weight->name != name || !applies(layer)) continue;
    require_bias_to_merge_into(layer);
    if (adapter.square) {
      add_mora(values, model.weights(adapter.square->name));
    } else {
      const HostTensor<float> up = mixed_up(model, adapter);
      add_product(values, adapter.scale, up, model.weights(adapter.down->name));
    }
    break;
  }
  return values;
}

}  // namespace detail

/// Returns a full parameter with its adapter, if it has one, merged in. The model is unchanged. All
/// ranks must call this together. Throws if the layer cannot be merged; see `check_merge`.
template <Backend B>
HostTensor<float> merged_weights(ShardedModel<B>& model, std::string_view name) {
  return detail::merged_for(model, name, [](const detail::AdaptedLayer& layer) {
    if (!detail::merges_in_place(layer)) detail::require_own_weight(layer, "merge");
    return true;
  });
}

/// Throws if the adapters cannot be merged. That is the case if a weight is tied to a layer that
/// does not share its adapter, if an adapter has a bias and its layer has none, or if the model
/// keeps a reference. This call is not collective.
template <Backend B>
void check_merge(const ShardedModel<B>& model) {
  detail::require(model.adapted_layers().empty() ||
                      std::ranges::none_of(model.parameters(), &ParameterRecord::is_reference),
                  "a merge would change the reference, which shares the base weights; export_model "
                  "writes the merged model");
  for (const detail::AdaptedLayer& layer : model.adapted_layers()) {
    if (!detail::merges_in_place(layer)) detail::require_own_weight(layer, "merge");
    detail::require_bias_to_merge_into(layer);
  }
}

/// Merges each adapter into its weight and then zeroes the adapter, so the model computes the same
/// function. All ranks must call this together. Throws as `check_merge` does.
template <Backend B>
void merge_adapters(ShardedModel<B>& model) {
  check_merge(model);
  for (const detail::AdaptedLayer& layer : model.adapted_layers()) {
    const detail::Adapter& adapter = layer.adapter;
    model.assign(layer.weight->name, merged_weights(model, layer.weight->name));
    if (adapter.up_bias) model.assign(layer.bias->name, merged_weights(model, layer.bias->name));
    for (const Parameter factor :
         std::array{adapter.square, adapter.up, adapter.up_bias, layer.first_up}) {
      if (factor) model.assign(factor->name, HostTensor<float>(factor->shape));
    }
  }
}

/// Initialises the adapters for `LoraOptions::pissa`, by moving each adapted weight's top singular
/// components into its adapter. Call it on all ranks once the weights are loaded. It does nothing
/// if that option is off, if it has already run, or if a checkpoint of such a run was loaded.
/// Throws if an adapted weight is tied.
template <Backend B>
void start_pissa(ShardedModel<B>& model) {
  bool& awaited = detail::StateAccess::of(model).awaits_pissa();
  if (!awaited) return;
  for (const detail::AdaptedLayer& layer : model.adapted_layers())
    detail::require_own_weight(layer, "start");
  Rank<B>& rank = model.rank();
  // The model still computes what the weights that it started from do.
  const auto start = detail::StateAccess::of(model).lineage().start;
  for (const detail::AdaptedLayer& layer : model.adapted_layers()) {
    const detail::Adapter& adapter = layer.adapter;
    HostTensor<float> weight = model.weights(layer.weight->name);
    detail::Factors top{HostTensor<float>(adapter.down->shape),
                        HostTensor<float>(adapter.up->shape)};
    rank.all_or_none("PiSSA", [&] {  // one rank's, since hosts may round differently
      if (rank.index() == 0)
        top = detail::top_singular(rank, weight, adapter.down->shape[0], adapter.scale);
    });
    for (HostTensor<float>* factor : std::array{&top.down, &top.up}) {
      const std::size_t bytes =
          rank.index() == 0 ? detail::to_size(factor->size()) * sizeof(float) : 0;
      const std::string shared = rank.first_text(
          {reinterpret_cast<const char*>(factor->data()), bytes}, "PiSSA's factors");
      std::memcpy(factor->data(), shared.data(), shared.size());
    }
    detail::add_product(weight, -adapter.scale, top.up, top.down);
    model.assign(layer.weight->name, weight);
    for (const Parameter down : std::array{adapter.down, layer.first_down})
      model.assign(down->name, top.down);
    for (const Parameter up : std::array{adapter.up, layer.first_up})
      model.assign(up->name, top.up);
  }
  detail::StateAccess::of(model).lineage().start = start;
  awaited = false;
}

}  // namespace zeropar
