// Carries named messages between ranks: in memory within a process, as files between processes.
#pragma once

#include <cstddef>
#include <cstring>
#include <filesystem>
#include <optional>
#include <string>

namespace gpusim::nccl {

/// Bytes, not text.
using Message = std::string;

template <class Header>
Message encode(const Header& header, const std::byte* payload = nullptr, std::size_t bytes = 0) {
  Message message(reinterpret_cast<const char*>(&header), sizeof header);
  if (bytes > 0) message.append(reinterpret_cast<const char*>(payload), bytes);
  return message;
}

template <class Header>
Header header_of(const Message& message) {
  Header header;
  std::memcpy(&header, message.data(), sizeof header);
  return header;
}

/// One rank's end of one communicator. Each topic is used once for each ordered pair of ranks.
class Mailbox {
 public:
  Mailbox(std::string communicator, int rank);

  const std::string& communicator() const { return communicator_; }

  void post(int to, bool same_process, const std::string& topic, Message message) const;
  std::optional<Message> take(int from, bool same_process, const std::string& topic) const;
  /// Drops what this rank has not taken. What it has sent stays: a slower peer may still need that.
  void close() const;

 private:
  std::string communicator_;
  int rank_;
  std::filesystem::path folder_;
};

}  // namespace gpusim::nccl
