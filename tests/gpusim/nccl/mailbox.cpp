#include "nccl/mailbox.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "core/violation.hpp"

namespace gpusim::nccl {
namespace {

namespace fs = std::filesystem;

/// By the path that the message would have as a file.
std::map<std::string, Message>& local_messages() {
  static auto& table = *new std::map<std::string, Message>;
  return table;
}

std::string file_name(int from, int to, const std::string& topic) {
  return "from" + std::to_string(from) + ".to" + std::to_string(to) + "." + topic;
}

}  // namespace

Mailbox::Mailbox(std::string communicator, int rank)
    : communicator_(std::move(communicator)),
      rank_(rank),
      folder_(fs::temp_directory_path() / communicator_) {}

void Mailbox::post(int to, bool same_process, const std::string& topic, Message message) const {
  const std::string path = folder_ / file_name(rank_, to, topic);
  if (same_process) {
    local_messages()[path] = std::move(message);
    return;
  }
  // Renamed into place, so that a reader sees all of it or nothing. A rank that closes may remove
  // the folder or the draft at any moment, hence the retries.
  const std::string draft = path + ".draft";
  for (int attempt = 0; attempt < 100; ++attempt) {
    mkdir(folder_.c_str(), S_IRWXU);
    std::ofstream file(draft, std::ios::binary);
    file << message;
    file.close();
    if (file && std::rename(draft.c_str(), path.c_str()) == 0) return;
  }
  reject("the simulator cannot write to ", folder_);
}

std::optional<Message> Mailbox::take(int from, bool same_process, const std::string& topic) const {
  const std::string path = folder_.native() + "/" + file_name(from, rank_, topic);
  if (same_process) {
    auto entry = local_messages().extract(path);
    return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
  }
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) return std::nullopt;
  Message message(file.tellg(), '\0');
  file.seekg(0).read(message.data(), static_cast<std::streamsize>(message.size()));
  unlink(path.c_str());
  return message;
}

void Mailbox::close() const {
  const auto is_obsolete = [&](const std::string& path) {
    if (!path.starts_with(folder_.native() + "/")) return false;
    const std::string name = fs::path(path).filename();
    return name.find(text(".to", rank_, ".")) != std::string::npos;
  };
  std::erase_if(local_messages(), [&](const auto& entry) { return is_obsolete(entry.first); });
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator();
       file.increment(error)) {
    if (is_obsolete(file->path())) unlink(file->path().c_str());
  }
  rmdir(folder_.c_str());  // succeeds for the last rank
}

}  // namespace gpusim::nccl
