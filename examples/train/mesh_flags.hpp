#pragma once

#include <string>
#include <vector>

#include "flags.hpp"

namespace train {

void parse_mesh(const std::string& text, Flags& flags);
/// The named axes come last, in that order.
void parse_axis_order(const std::vector<std::string>& names, zeropar::Mesh& mesh);

}  // namespace train
