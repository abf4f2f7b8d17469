#pragma once

// The flags whose value is a list such as r=8,alpha=16,targets=q_proj+v_proj.

#include <string>
#include <vector>

#include "flags.hpp"
#include "zeropar/ops/experts/options.hpp"

namespace train {

std::vector<std::string> keys_in(const char* flag, const std::string& text);

// Each changes only the options that the text names.
zeropar::LoraOptions parse_lora(const std::string& text, zeropar::LoraOptions options);
zeropar::DistillationOptions parse_distill(const std::string& text,
                                           zeropar::DistillationOptions options);
zeropar::DpoOptions parse_dpo(const std::string& text, zeropar::DpoOptions options);
zeropar::GenerationOptions parse_generation(const std::string& text,
                                            zeropar::GenerationOptions options);
zeropar::ExpertOptions parse_experts(const std::string& text, zeropar::ExpertOptions options);

}  // namespace train
