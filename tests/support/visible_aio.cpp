// POSIX asynchronous I/O for builds under ThreadSanitizer. glibc starts its own I/O threads in a
// way that the sanitizer cannot see, and the sanitizer then crashes. These transfers run on
// ordinary threads, so it also checks who touches a buffer while the buffer is in flight.

#include <aio.h>
#include <unistd.h>

#include <cerrno>
#include <future>
#include <memory>

namespace {

/// The bytes that were moved, or the negated error number. A request with no notification has no
/// use for `sival_ptr`, so that holds it.
using Outcome = std::shared_future<ssize_t>;

Outcome* outcome_of(const aiocb* request) {
  return static_cast<Outcome*>(request->aio_sigevent.sigev_value.sival_ptr);
}

template <class Move>
int start_transfer(aiocb* request, Move move) {
  const auto transfer = [move, file = request->aio_fildes,
                         memory = const_cast<void*>(request->aio_buf), bytes = request->aio_nbytes,
                         offset = request->aio_offset] {
    const ssize_t moved = move(file, memory, bytes, offset);
    return moved < 0 ? -ssize_t{errno} : moved;
  };
  request->aio_sigevent.sigev_value.sival_ptr =
      new Outcome(std::async(std::launch::async, transfer));
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, bugprone-exception-escape)
int aio_read(aiocb* request) noexcept { return start_transfer(request, ::pread); }
int aio_write(aiocb* request) noexcept { return start_transfer(request, ::pwrite); }

/// It waits for the transfer, so nobody needs `aio_suspend`.
int aio_error(const aiocb* request) noexcept {
  const ssize_t moved = outcome_of(request)->get();
  return moved < 0 ? static_cast<int>(-moved) : 0;
}

ssize_t aio_return(aiocb* request) noexcept {
  const ssize_t moved = std::unique_ptr<Outcome>(outcome_of(request))->get();
  return moved < 0 ? -1 : moved;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, bugprone-exception-escape)
