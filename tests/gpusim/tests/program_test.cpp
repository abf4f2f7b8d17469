// What only a whole process shows: the environment, the exit status and host segfaults.
#include <array>
#include <cstdio>

#include "support.hpp"

namespace {

struct Outcome {
  std::string output;
  int status;
};

Outcome run(const std::string& environment, const std::string& mode = "") {
  const std::string command = environment + " exec '" GPUSIM_PROGRAM "' " + mode + " 2>&1";
  // NOLINTNEXTLINE(bugprone-command-processor): the shell sets the environment, from literals.
  std::FILE* pipe = popen(command.c_str(), "r");
  REQUIRE(pipe != nullptr);
  std::array<char, 1024> text{};
  const std::size_t length = std::fread(text.data(), 1, text.size(), pipe);
  return {std::string(text.data(), length), pclose(pipe)};
}

}  // namespace

TEST_SUITE_BEGIN("program");

TEST_CASE("units link together, with their libraries' definitions and OpenMP") {
  const Outcome outcome = run("");
  CHECK(outcome.output == "cudaSuccess 42\n");
  CHECK(outcome.status == 0);
}

TEST_CASE("the environment describes the machine") {
  CHECK(run("GPUSIM_DRIVER=0").output == "cudaErrorInsufficientDriver 0\n");
  CHECK(run("GPUSIM_DEVICES=0").output == "cudaErrorNoDevice 0\n");
  CHECK(run("GPUSIM_MEMORY_MB=1").output == "cudaErrorMemoryAllocation 0\n");
  CHECK(run("GPUSIM_COMPUTE_CAPABILITY=75").output == "cudaErrorNoKernelImageForDevice 0\n");
  CHECK(run("GPUSIM_DEVICES=many").output.find("is not a number") != std::string::npos);
}

TEST_CASE("a fault that nobody took fails the process") {
  const Outcome outcome = run("", "ignore-fault");
  CHECK(outcome.output.find("nobody took") != std::string::npos);
  CHECK(outcome.status != 0);
}

TEST_CASE("the host cannot read through a device pointer") {
  const Outcome outcome = run("", "dereference");
  CHECK(outcome.output.find("the host dereferenced a device pointer") != std::string::npos);
  CHECK(outcome.status != 0);
}

TEST_SUITE_END();
