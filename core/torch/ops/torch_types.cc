#include "core/torch/ops/torch_types.h"

#include <algorithm>
#include <array>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "core/base/checked.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

using DTypes = std::array<std::optional<DType>, c10::NumScalarTypes>;

// Indexed by LibTorch's element type.
const DTypes& KnownDTypes() {
  static const DTypes known = [] {
    DTypes dtypes;
    for (int i = 0; i < static_cast<int>(at::ScalarType::Undefined); ++i) {
      dtypes[i] = DType::Named(c10::getDtypeNames(static_cast<at::ScalarType>(i)).first);
    }
    return dtypes;
  }();
  return known;
}

// LibTorch's messages go on with advice for its own developers, and may quote users' text.
absl::Status FirstLine(std::string_view message) {
  constexpr size_t kMaxLength = 400;
  message = absl::StripLeadingAsciiWhitespace(message);
  std::string line(message.substr(0, std::min(message.find('\n'), kMaxLength)));
  std::ranges::replace_if(line, [](char c) { return !absl::ascii_isprint(c); }, '?');
  return Invalid(line);
}

}  // namespace

at::ScalarType ToTorch(DType dtype) {
  const DTypes& known = KnownDTypes();
  return static_cast<at::ScalarType>(std::ranges::find(known, dtype) - known.begin());
}

DType DTypeOf(at::ScalarType type) {
  const std::optional<DType> dtype = KnownDTypes()[static_cast<int>(type)];
  TORCH_CHECK(dtype, "the element type ", type, " is not supported");
  return *dtype;
}

TensorType TypeOf(const at::TensorBase& tensor) {
  CheckedProduct(tensor.numel(), tensor.element_size());  // A broadcast view can be this large.
  return {.dtype = DTypeOf(tensor.scalar_type()),
          .shape = {tensor.sizes().begin(), tensor.sizes().end()},
          .strides = {tensor.strides().begin(), tensor.strides().end()}};
}

absl::Status Catch(absl::FunctionRef<void()> body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const c10::Error& error) {
    return FirstLine(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return FirstLine(error.what());
  }
}

c10::WarningHandler* SilentHandler() {
  static struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } handler;
  return &handler;
}

}  // namespace meshplan
