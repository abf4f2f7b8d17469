// The variables that the examples in docs/api/ assume. check.sh extracts and compiles the examples.

#define ZEROPAR_PREBUILT_CUDA  // as its target does, so that `attach` takes an NCCL communicator

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <zeropar/planner.hpp>
#include <zeropar/zeropar.hpp>

namespace reference {

namespace zp = zeropar;
using Model = zp::Llama<zp::LlamaTensorParallel>;

// On a rank, inside `launch`:
extern zp::Rank<zp::Cpu>& rank;
extern zp::Engine<zp::Policy<>, zp::Cpu, Model>& engine;
extern const zp::LlamaConfig config;
extern const zp::TokenSamples samples;
extern const zp::TokenBatch batch;
const auto loss = [](auto& model, auto& micro) { return model.loss(micro.x, micro.y); };

// In a model's constructor:
extern const zp::Scope scope;
constexpr zp::Index hidden = 512, vocabulary = 32000;

// In a forward pass or a loss function:
extern const Model model;
extern const zp::Linear head;                                   // hidden to vocabulary
extern const zp::Tensor<zp::Cpu, float, zp::Replicate> x, y;    // [batch, seq, hidden]
extern const zp::Tensor<zp::Cpu, float, zp::Replicate> logits;  // [batch, seq, vocabulary]
extern const zp::Input<zp::Cpu, float> targets;                 // [batch, seq, hidden]
extern const zp::Ids<zp::Cpu, float> tokens, labels, mask;      // [batch, seq]
extern const zp::Ids<zp::Cpu, float> classes;                   // [batch]
extern const zp::Parameter gain, bias;                          // [hidden]
extern const zp::Parameter table;                               // [vocabulary, hidden]

#include "reference.examples"

}  // namespace reference
