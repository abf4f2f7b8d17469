#pragma once

// A small GPT in plain LibTorch. All that it has of zeropar is the wrapper around each block.

#include <torch/nn/functional/loss.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <memory>
#include <string>
#include <vector>
#include <zeropar/interop/torch.hpp>

namespace nn = torch::nn;
namespace zp = zeropar;

namespace gpt {

constexpr int vocabulary = 512, hidden = 384, heads = 6, layers = 24, length = 32;

struct Block : nn::Module {
  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(nn::LayerNormOptions({hidden})));
  nn::Linear qkv =
      register_module("qkv", nn::Linear(nn::LinearOptions(hidden, 3L * hidden).bias(false)));
  nn::Linear out = register_module("out", nn::Linear(hidden, hidden));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(nn::LayerNormOptions({hidden})));
  nn::Linear up = register_module("up", nn::Linear(hidden, 4 * hidden));
  nn::Linear down = register_module("down", nn::Linear(4 * hidden, hidden));

  /// x is [batch, length, hidden].
  torch::Tensor forward(torch::Tensor x) {
    const auto parts =
        qkv(norm1(x)).unflatten(-1, {3, heads, hidden / heads}).permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor mixed =
        torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0.0, true);
    x = x + out(mixed.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(norm2(x))));
  }
};

struct Transformer : nn::Module {
  nn::Embedding table = register_module("table", nn::Embedding(vocabulary, hidden));
  torch::Tensor positions = register_parameter("positions", torch::randn({length, hidden}) * 0.02);
  std::vector<std::shared_ptr<zp::Gathered<Block>>> blocks;
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({hidden})));

  Transformer() {
    nn::init::normal_(table->weight, 0.0, 0.02);
    for (int layer = 0; layer < layers; ++layer) {
      const auto block = std::make_shared<zp::Gathered<Block>>();
      blocks.push_back(register_module("block" + std::to_string(layer), block));
    }
  }

  /// The head is the embeddings' table.
  torch::Tensor loss(const torch::Tensor& tokens) {
    torch::Tensor x = table(tokens) + positions;
    for (const auto& block : blocks) x = block->forward(x);
    const torch::Tensor logits = torch::matmul(norm(x), table->weight.t());
    return nn::functional::cross_entropy(logits.flatten(0, 1),
                                         (tokens.flatten() * 7 + 3) % vocabulary);
  }
};

}  // namespace gpt
