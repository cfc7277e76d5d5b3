#include "server/solve/inflating_stream.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/base/status.h"

namespace meshplan {
namespace {

absl::Status StatusOfLastRead(gzFile file) {
  int error = Z_ERRNO;
  gzerror(file, &error);
  if (error == Z_OK) return absl::OkStatus();
  if (error == Z_ERRNO) return Invalid("it cannot be read: ", std::strerror(errno));
  return Invalid("its gzip data is ", error == Z_BUF_ERROR ? "cut short" : "damaged");
}

}  // namespace

InflatingStream::InflatingStream(int descriptor)
    : file_(gzdopen(descriptor, "rb")), buffer_(1 << 17), next_(buffer_.data()), end_(next_) {
  Refill();
}

InflatingStream::~InflatingStream() { gzclose(file_); }

int64_t InflatingStream::Line() const {
  return lines_ + std::count(buffer_.data(), next_, '\n') + 1;
}

void InflatingStream::Refill() {
  next_ = end_;
  lines_ = Line() - 1;
  offset_ = Tell();
  const int count = std::max(0, gzread(file_, buffer_.data(), buffer_.size()));
  status_.Update(StatusOfLastRead(file_));
  if (count == 0) buffer_[0] = '\0';
  next_ = buffer_.data();
  end_ = next_ + count;
}

}  // namespace meshplan
