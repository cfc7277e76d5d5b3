#include "server/rpc/status.h"

#include <string>
#include <string_view>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "google/protobuf/util/time_util.h"
#include "google/rpc/error_details.pb.h"
#include "google/rpc/status.pb.h"
#include "grpcpp/support/status.h"
#include "utf8_validity.h"

namespace meshplan {
namespace {

constexpr std::string_view kTypeUrlPrefix = "type.googleapis.com/";

// Trailers above 8 kB randomly become RESOURCE_EXHAUSTED. The message is in them twice, and one
// copy is percent-encoded, which can triple it.
constexpr size_t kMaxMessageBytes = 1600;

// Also cuts at invalid UTF-8, for which a client would fail to parse the details.
std::string Shortened(std::string_view message) {
  const size_t size = utf8_range::SpanStructurallyValid(message.substr(0, kMaxMessageBytes));
  return absl::StrCat(message.substr(0, size), size < message.size() ? "..." : "");
}

}  // namespace

absl::Status WithDetail(absl::Status status, const google::protobuf::MessageLite& detail) {
  status.SetPayload(absl::StrCat(kTypeUrlPrefix, detail.GetTypeName()), detail.SerializeAsCord());
  return status;
}

absl::Status Busy(std::string_view message, absl::Duration retry_delay) {
  google::rpc::RetryInfo retry;
  *retry.mutable_retry_delay() = google::protobuf::util::TimeUtil::NanosecondsToDuration(
      absl::ToInt64Nanoseconds(retry_delay));
  return WithDetail(absl::ResourceExhaustedError(absl::StrCat(message, "; try again later")),
                    retry);
}

absl::Status Missing(std::string_view type, std::string_view name) {
  google::rpc::ResourceInfo resource;
  resource.set_resource_type(type);
  resource.set_resource_name(Shortened(name.substr(0, 200)));
  return WithDetail(absl::NotFoundError(absl::StrCat("no ", type, " is stored as ", Quoted(name))),
                    resource);
}

absl::Status InField(std::string_view field, absl::Status status) {
  if (!absl::IsInvalidArgument(status)) return status;
  google::rpc::BadRequest request;
  request.add_field_violations()->set_field(field);
  return WithDetail(std::move(status), request);
}

google::rpc::Status ToProto(const absl::Status& status) {
  google::rpc::Status proto;
  proto.set_code(status.raw_code());
  proto.set_message(Shortened(status.message()));
  status.ForEachPayload([&](std::string_view type_url, const absl::Cord& payload) {
    if (!type_url.starts_with(kTypeUrlPrefix)) return;
    google::protobuf::Any& detail = *proto.add_details();
    detail.set_type_url(type_url);
    detail.set_value(std::string(payload));
  });
  return proto;
}

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  const google::rpc::Status proto = ToProto(status);
  return {static_cast<grpc::StatusCode>(status.code()), proto.message(),
          proto.details().empty() ? "" : proto.SerializeAsString()};
}

absl::Status FromGrpc(const grpc::Status& status) {
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  if (google::rpc::Status proto; proto.ParseFromString(status.error_details())) {
    for (const google::protobuf::Any& detail : proto.details()) {
      result.SetPayload(detail.type_url(), absl::Cord(detail.value()));
    }
  }
  return result;
}

}  // namespace meshplan
