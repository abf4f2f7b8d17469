#pragma once

#include <aio.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "zeropar/core/descriptor.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

/// One rank's offloaded arrays in one folder. The file is unlinked as soon as it is made, so jobs
/// can share the folder, and the system frees it however the process ends.
///
/// Transfers use the C library's asynchronous I/O, which also works in containers that forbid
/// io_uring. They bypass the page cache, and so move whole blocks between aligned addresses.
class OffloadFile {
 public:
  static constexpr Index block = 4096;

  /// A read or a write in flight. Its memory must outlive it.
  class Transfer {
   public:
    Transfer() = default;
    Transfer(const Transfer&) = delete;
    Transfer& operator=(const Transfer&) = delete;
    ~Transfer() { wait(); }

    /// Throws if it failed. It does nothing if none was started.
    void finish() {
      OffloadFile* file = file_;
      const int error = wait();
      if (error != 0)
        file->fail_to(request_->aio_lio_opcode == LIO_WRITE ? "write" : "read", error);
    }

   private:
    friend class OffloadFile;

    int wait() {
      if (std::exchange(file_, nullptr) == nullptr) return 0;
      const aiocb* const own = request_.get();
      int error = 0;
      while ((error = ::aio_error(own)) == EINPROGRESS) ::aio_suspend(&own, 1, nullptr);
      const bool is_whole =
          ::aio_return(request_.get()) == static_cast<ssize_t>(request_->aio_nbytes);
      return error != 0 || is_whole ? error : EIO;
    }

    // `aiocb` contains a zero-length array, so standard C++ does not allow it as a direct member.
    std::unique_ptr<aiocb> request_ = std::make_unique<aiocb>();
    OffloadFile* file_ = nullptr;
  };

  explicit OffloadFile(const std::string& folder) : path_(folder + "/zeropar-offload-XXXXXX") {
    std::error_code error;
    std::filesystem::create_directories(folder, error);
    if (error) fail_to("create", error.value());
    const int first = lanes_.emplace_back(::mkostemp(path_.data(), O_CLOEXEC)).value;
    if (first < 0 || ::unlink(path_.c_str()) != 0) fail_to("create", errno);
    ::fcntl(first, F_SETFL, O_DIRECT);  // A file system that cannot do that keeps its cache.
    // The C library runs the requests of one descriptor in turn.
    while (lanes_.size() < 8) {
      if (lanes_.emplace_back(::fcntl(first, F_DUPFD_CLOEXEC, 0)).value < 0)
        fail_to("create", errno);
    }
  }

  /// Appends this many zero bytes and returns their offset. The space is reserved, so a later write
  /// cannot find the disk full.
  Index extend(Index bytes) {
    const Index padded = round_up(std::max<Index>(bytes, 1), block);
    if (const int error = ::posix_fallocate(lanes_.front().value, size_, padded))
      fail_to(concat("reserve ", ceil_div(size_ + padded, Index{1} << 20), " MiB for"), error);
    return std::exchange(size_, size_ + padded);
  }

  /// `memory` and `offset` are aligned to a block, and both have room for `bytes` rounded up to
  /// one.
  void start(Transfer& transfer, bool writes, void* memory, Index offset, Index bytes) {
    transfer.finish();
    if (!failure_.empty()) fail(failure_);  // It may hold half an update.
    aiocb& request = *transfer.request_ = {};
    request.aio_fildes = lanes_[turn_++ % lanes_.size()].value;
    request.aio_lio_opcode = writes ? LIO_WRITE : LIO_READ;
    request.aio_buf = memory;
    request.aio_offset = offset;
    request.aio_nbytes = to_size(round_up(bytes, block));
    request.aio_sigevent.sigev_notify = SIGEV_NONE;
    if ((writes ? ::aio_write(&request) : ::aio_read(&request)) != 0)
      fail_to(writes ? "write" : "read", errno);
    transfer.file_ = this;
  }

  /// Reads or writes an unaligned byte range in pieces. `visit(memory, done, count)` consumes each
  /// piece, or fills it if `writes` is set. The disk transfers one piece while the next is visited.
  template <class Visit>
  void visit(bool writes, Index offset, Index bytes, const Visit& visit) {
    if (!bounce_) bounce_.reset(static_cast<std::byte*>(std::aligned_alloc(block, 2 * piece)));
    const Index end = offset + bytes, first = offset / block * block;
    std::array<Transfer, 2> transfers;
    const auto side = [&](Index at) { return to_size((at - first) / piece % 2); };
    const auto memory = [&](Index at) { return bounce_.get() + (side(at) * piece); };
    const auto move = [&](bool out, Index at, Index within, Index count) {
      start(transfers[side(at)], out, memory(at) + within, at + within, count);
    };
    if (!writes && bytes > 0) move(false, first, 0, std::min(piece, end - first));
    for (Index at = first; at < end && bytes > 0; at += piece) {
      const Index begin = std::max(at, offset), stop = std::min(at + piece, end);
      if (!writes && stop < end) move(false, stop, 0, std::min(piece, end - stop));
      if (writes && begin > at) move(false, at, 0, block);
      if (writes && stop % block != 0) move(false, at, (stop - at) / block * block, block);
      transfers[side(at)].finish();
      visit(memory(at) + (begin - at), begin - offset, stop - begin);
      if (writes) move(true, at, 0, stop - at);
    }
    for (Transfer& transfer : transfers) transfer.finish();
  }

 private:
  static constexpr Index piece = Index{4} << 20;

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  [[noreturn]] void fail_to(const std::string& action, int error) {
    failure_ = concat("cannot ", action, " the offload file ", path_, ": ",
                      std::generic_category().message(error));
    fail(failure_);
  }

  std::string path_, failure_;
  std::vector<Descriptor> lanes_;
  std::size_t turn_ = 0;
  Index size_ = 0;
  std::unique_ptr<std::byte, Free> bounce_;
};

}  // namespace zeropar::detail
