#pragma once

#include <list>
#include <memory>
#include <set>
#include <string>
#include <tuple>

#include "zeropar/comm/mpi/session.hpp"
#include "zeropar/comm/process/post.hpp"

namespace zeropar::detail {

/// Sends the monitor's messages over MPI. An error loses the message, which the monitor's deadlines
/// then detect.
class MpiPost final : public Post {
 public:
  explicit MpiPost(MpiSession& session) : session_(session) {}

  /// MPI may still use the bytes of a message that has not ended, so they are never freed.
  ~MpiPost() override {
    for (std::list<Message>* unfinished : {&leaving_, &coming_}) {
      for (Message& message : *unfinished) std::ignore = message.bytes.release();
    }
  }

  void send(int process, const Letter& letter) override {
    const std::lock_guard lock(session_.mutex());
    Message& message = leaving_.emplace_back(process, letter.bytes());
    MPI_Isend(message.bytes->data(), static_cast<int>(message.bytes->size()), MPI_BYTE, process,
              tag(), session_.communicator(), &message.request);
  }

  bool poll() override {
    const std::lock_guard lock(session_.mutex());
    // The first probe may only pull in from the network what the second one then finds.
    for (int misses = 0; misses < 2;) misses = start_receiving() ? 0 : misses + 1;
    std::set<int> held_up;
    for (auto message = coming_.begin(); message != coming_.end();) {
      if (held_up.contains(message->peer) || !message->ended()) {
        held_up.insert(message++->peer);
        continue;
      }
      if (!message->lost) inbox.push_back({message->peer, Letter(std::move(*message->bytes))});
      message = coming_.erase(message);
    }
    leaving_.remove_if([](Message& message) { return message.ended(); });
    return leaving_.empty();
  }

  std::chrono::milliseconds period() const override { return std::chrono::milliseconds(20); }

 private:
  struct Message {
    Message(int process, std::string content)
        : peer(process), bytes(std::make_unique<std::string>(std::move(content))) {}

    bool ended() {
      int done = 0;
      lost = MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS;
      return lost || done != 0;
    }

    int peer;
    std::unique_ptr<std::string> bytes;
    MPI_Request request = MPI_REQUEST_NULL;
    bool lost = false;
  };

  int tag() const { return session_.tag(MpiSession::letters); }

  bool start_receiving() {
    int found = 0;
    MPI_Message match = MPI_MESSAGE_NULL;
    MPI_Status status{};
    MPI_Improbe(MPI_ANY_SOURCE, tag(), session_.communicator(), &found, &match, &status);
    if (found == 0) return false;
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    Message& message = coming_.emplace_back(status.MPI_SOURCE, std::string(to_size(size), '\0'));
    MPI_Imrecv(message.bytes->data(), size, MPI_BYTE, &match, &message.request);
    return true;
  }

  MpiSession& session_;
  std::list<Message> leaving_, coming_;
};

}  // namespace zeropar::detail
