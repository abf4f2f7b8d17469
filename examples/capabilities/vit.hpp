#pragma once

// A vision transformer with the parameter names of google/vit-base-patch16-224, split over tp.

#include "pretrained.hpp"

namespace pretrained {

struct VitLayer {
  zp::Index head_size;
  zp::LayerNorm before, after;
  Widening query, key, value, up;
  Narrowing out, down;

  VitLayer(const zp::Scope& s, const Config& c, zp::Index hidden)
      : head_size(hidden / c["num_attention_heads"]),
        before(s / "layernorm_before", hidden, c.real("layer_norm_eps")),
        after(s / "layernorm_after", hidden, c.real("layer_norm_eps")),
        query(s / "attention.attention.query", hidden, hidden, biased),
        key(s / "attention.attention.key", hidden, hidden, biased),
        value(s / "attention.attention.value", hidden, hidden, biased),
        up(s / "intermediate.dense", hidden, c["intermediate_size"], biased),
        out(s / "attention.output.dense", hidden, hidden, biased),
        down(s / "output.dense", c["intermediate_size"], hidden, biased) {}

  auto operator()(const auto& x) const {
    const auto normed = before(x);
    const auto q = query(normed), k = key(normed), v = value(normed);
    const auto attended =
        x + out(zp::attention(q, k, v, {.head_size = head_size, .causal = false}));
    return attended + down(zp::gelu_exact(up(after(attended))));
  }
};

struct Vit {
  zp::Index hidden, side;  // An image is side x side patches.
  zp::Parallel<zp::ColWise, zp::Conv2d, zp::GatherOutput> patches;
  zp::Parameter class_token, places;
  zp::Blocks<VitLayer> layers;
  zp::LayerNorm norm;
  Widening classifier;

  Vit(const zp::Scope& s, const Config& c)
      : hidden(c["hidden_size"]),
        side(c["image_size"] / c["patch_size"]),
        patches(s / "vit.embeddings.patch_embeddings.projection", c["num_channels"], hidden,
                {.kernel = c["patch_size"], .stride = c["patch_size"], .bias = true}),
        class_token(
            s.parameter("vit.embeddings.cls_token", {1, 1, hidden}, zp::Init::normal(0.02F))),
        places(s.parameter("vit.embeddings.position_embeddings", {1, 1 + (side * side), hidden},
                           zp::Init::normal(0.02F))),
        layers(s / "vit.encoder.layer", c["num_hidden_layers"], c, hidden),
        norm(s / "vit.layernorm", hidden, c.real("layer_norm_eps")),
        classifier(s / "classifier", hidden, c.size_of("id2label"), biased) {}

  /// pixels[batch, channels, height, width], as transformers has them, to logits[batch, classes].
  auto operator()(const auto& pixels) const {
    const auto image = zp::transpose<2, 3>(zp::transpose<1, 2>(pixels));
    const auto tokens = zp::concatenate(class_token, zp::flatten<1>(patches(image)), zp::seq);
    const auto first = zp::slice(layers(tokens + places), zp::seq, {0, 1});
    return classifier(norm(zp::flatten<1>(first)));
  }
};

}  // namespace pretrained
