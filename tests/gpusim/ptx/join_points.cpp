// Post-dominators by the iterative algorithm of Cooper, Harvey and Kennedy, on the reversed graph.
#include <ranges>

#include "ptx/program.hpp"

namespace gpusim::ptx {
namespace {

using Node = std::uint32_t;
using Edges = std::vector<std::vector<Node>>;
constexpr Node nowhere = Instruction::nowhere;

/// The last node stands for leaving the kernel. A trap leads nowhere, so that an assertion does not
/// postpone the join of the branches around it.
Edges successors_of(const Program& program) {
  const auto end = static_cast<Node>(program.code.size());
  Edges successors(end + 1);
  for (Node node = 0; node < end; ++node) {
    const Instruction& instruction = program.code[node];
    bool falls_through = instruction.guard != ZeroRow;
    switch (instruction.flow) {
      case Flow::Branch: successors[node] = {instruction.target}; break;
      case Flow::IndexedBranch: successors[node] = program.branch_tables[instruction.target]; break;
      case Flow::Exit: successors[node] = {end}; break;
      case Flow::Trap: break;
      default: falls_through = true;
    }
    if (falls_through) successors[node].push_back(node + 1);
  }
  return successors;
}

std::vector<Node> postorder_from_end(const Edges& successors) {
  Edges unexplored(successors.size());
  for (Node node = 0; node < successors.size(); ++node) {
    for (const Node successor : successors[node]) unexplored[successor].push_back(node);
  }
  std::vector<Node> order;
  std::vector<Node> stack{static_cast<Node>(successors.size() - 1)};
  std::vector<bool> seen(successors.size());
  while (!stack.empty()) {
    std::vector<Node>& predecessors = unexplored[stack.back()];
    if (predecessors.empty()) {
      order.push_back(stack.back());
      stack.pop_back();
      continue;
    }
    const Node next = predecessors.back();
    predecessors.pop_back();
    if (!seen[next]) stack.push_back(next);
    seen[next] = true;
  }
  return order;
}

}  // namespace

void find_join_points(Program& program) {
  const Edges successors = successors_of(program);
  const std::vector<Node> order = postorder_from_end(successors);
  std::vector<std::size_t> rank(successors.size());
  for (std::size_t i = 0; i < order.size(); ++i) rank[order[i]] = i;

  const Node end = order.back();
  std::vector<Node> dominator(successors.size(), nowhere);
  dominator[end] = end;
  const auto common = [&](Node a, Node b) {
    while (a != b) {
      Node& lower = rank[a] < rank[b] ? a : b;
      lower = dominator[lower];
    }
    return a;
  };
  for (bool changed = true; changed;) {
    changed = false;
    for (const Node node : order | std::views::reverse | std::views::drop(1)) {
      Node found = nowhere;
      for (const Node successor : successors[node]) {
        if (dominator[successor] == nowhere) continue;
        found = found == nowhere ? successor : common(found, successor);
      }
      changed |= std::exchange(dominator[node], found) != found;
    }
  }

  for (Node node = 0; node < end; ++node) {
    if (successors[node].size() < 2 || dominator[node] >= end) continue;
    program.code[node].join = dominator[node];
    program.code[dominator[node]].is_join = true;
  }
}

}  // namespace gpusim::ptx
