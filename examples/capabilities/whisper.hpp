#pragma once

// Whisper with the parameter names of openai/whisper-tiny, split over tp.

#include <optional>

#include "pretrained.hpp"

namespace pretrained {

struct WhisperAttention {
  zp::Index head_size;
  Widening query, key, value;
  Narrowing out;

  WhisperAttention(const zp::Scope& s, zp::Index hidden, zp::Index heads)
      : head_size(hidden / heads),
        query(s / "q_proj", hidden, hidden, biased),
        key(s / "k_proj", hidden, hidden),
        value(s / "v_proj", hidden, hidden, biased),
        out(s / "out_proj", hidden, hidden, biased) {}

  auto operator()(const auto& x, const auto& source, bool causal) const {
    const auto q = query(x), k = key(source), v = value(source);
    return out(zp::attention(q, k, v, {.head_size = head_size, .causal = causal}));
  }
};

struct WhisperLayer {
  zp::LayerNorm own_norm, mlp_norm;
  WhisperAttention own;
  Widening up;
  Narrowing down;

  WhisperLayer(const zp::Scope& s, zp::Index hidden, zp::Index heads, zp::Index inner)
      : own_norm(s / "self_attn_layer_norm", hidden),
        mlp_norm(s / "final_layer_norm", hidden),
        own(s / "self_attn", hidden, heads),
        up(s / "fc1", hidden, inner, biased),
        down(s / "fc2", inner, hidden, biased) {}

  auto attend(const auto& x, bool causal) const {
    const auto normed = own_norm(x);
    return x + own(normed, normed, causal);
  }
  auto think(const auto& x) const { return x + down(zp::gelu_exact(up(mlp_norm(x)))); }
  auto operator()(const auto& x) const { return think(attend(x, false)); }
};

struct WhisperDecoderLayer {
  WhisperLayer layer;
  zp::LayerNorm cross_norm;
  WhisperAttention cross;

  WhisperDecoderLayer(const zp::Scope& s, zp::Index hidden, zp::Index heads, zp::Index inner)
      : layer(s, hidden, heads, inner),
        cross_norm(s / "encoder_attn_layer_norm", hidden),
        cross(s / "encoder_attn", hidden, heads) {}

  auto operator()(const auto& x, const auto& heard) const {
    const auto attended = layer.attend(x, true);
    return layer.think(attended + cross(cross_norm(attended), heard, false));
  }
};

struct WhisperEncoder {
  zp::Index hidden;
  zp::Parallel<zp::ColWise, zp::Conv1d> first;
  zp::Parallel<zp::RowWise, zp::Conv1d> second;
  zp::Parameter places;
  zp::Blocks<WhisperLayer> layers;
  zp::LayerNorm norm;

  WhisperEncoder(const zp::Scope& s, const Config& c)
      : hidden(c["d_model"]),
        first(s / "conv1", c["num_mel_bins"], hidden, {.kernel = 3, .padding = 1, .bias = true}),
        second(s / "conv2", hidden, hidden, {.kernel = 3, .stride = 2, .padding = 1, .bias = true}),
        places(s.frozen().parameter("embed_positions.weight", {c["max_source_positions"], hidden},
                                    zp::Init::normal(0.02F))),
        layers(s / "layers", c["encoder_layers"], hidden, c["encoder_attention_heads"],
               c["encoder_ffn_dim"]),
        norm(s / "layer_norm", hidden) {}

  /// A spectrogram [batch, bins, frames], as transformers has it, to [batch, frames / 2, hidden].
  auto operator()(const auto& spectrogram) const {
    const auto wide = zp::gelu_exact(first(zp::transpose<1, 2>(spectrogram)));
    return norm(layers(zp::gelu_exact(second(wide)) + places));
  }
};

struct Whisper {
  WhisperEncoder encoder;
  zp::Parallel<zp::RowWise, zp::Embedding> embed;
  zp::Embedding places;
  zp::Blocks<WhisperDecoderLayer> layers;
  zp::LayerNorm norm;
  Widening head;

  Whisper(const zp::Scope& s, const Config& c)
      : encoder(s / "model.encoder", c),
        embed(s / "model.decoder.embed_tokens", c["vocab_size"], encoder.hidden,
              {.padding_id = static_cast<zp::Token>(c["pad_token_id"])}),
        places(s / "model.decoder.embed_positions", c["max_target_positions"], encoder.hidden),
        layers(s / "model.decoder.layers", c["decoder_layers"], encoder.hidden,
               c["decoder_attention_heads"], c["decoder_ffn_dim"]),
        norm(s / "model.decoder.layer_norm", encoder.hidden),
        head(s / "proj_out", encoder.hidden, c["vocab_size"], {.tied_to = embed.weight()}) {}

  zp::Loss loss(const auto& batch) const {
    const auto heard = encoder(batch.spectrogram);
    const auto words = embed(batch.tokens);
    const auto x = layers(words + places(zp::positions(batch.tokens)), heard);
    return zp::head_loss(head, norm(x), batch.labels);
  }
};

template <class Spectrogram, class Tokens, class Labels>
struct Transcripts {
  Spectrogram spectrogram;
  Tokens tokens;
  Labels labels;
};

/// Whisper's encoder speaks to a frozen GPT-2. The adaptor joins each two frames into one
/// embedding, which takes the place of a negative token.
struct Listener {
  WhisperEncoder encoder;
  zp::Linear adaptor;
  zp::Frozen<zp::Gpt<zp::GptTensorParallel>> language;

  Listener(const zp::Scope& s, const Config& whisper, const zp::GptConfig& gpt)
      : encoder(s / "model.encoder", whisper),
        adaptor(s / "adaptor", 2 * encoder.hidden, gpt.hidden),
        language(s / "llm", gpt) {}

  zp::Loss loss(const auto& batch) const {
    const auto heard = encoder(batch.spectrogram);
    const auto pairs = zp::unflatten<zp::seq>(heard, heard.shape()[zp::seq] / 2, 2);
    const auto frames = adaptor(zp::flatten<-2>(pairs));
    const auto text = language.embed(zp::replace_negative(batch.tokens, 0));
    return zp::cross_entropy(language.from_embeddings(zp::splice(text, frames, batch.tokens)),
                             batch.labels);
  }
};

/// Two sounds, a low one and a high one, with two tokens each. The first token follows from the
/// sound.
inline auto two_sounds(const Config& whisper, zp::Token first_input) {
  using Ids = zp::HostTensor<zp::Token>;
  const zp::Index bins = whisper["num_mel_bins"], frames = 2 * whisper["max_source_positions"];
  Transcripts<zp::HostTensor<float>, Ids, Ids> batch{
      zp::HostTensor<float>({2, bins, frames}), Ids({2, 2}, {first_input, 10, first_input, 11}),
      Ids({2, 2}, {10, 12, 11, 12})};
  std::fill_n(batch.spectrogram.begin(), frames, 1.0F);
  std::fill_n(batch.spectrogram.end() - frames, frames, 1.0F);
  return batch;
}

}  // namespace pretrained
