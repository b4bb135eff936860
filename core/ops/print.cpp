#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/device.h>
#include <tensordict/core/support/dtype.h>

#include <ostream>

namespace tensordict {

using namespace detail;

namespace {

void print_leaf(std::ostream& stream, const Storage& level, const LeafInfo& info) {
  stream << dtype_name(info.dtype) << " [";
  const char* separator = "";
  for (const int64_t size : concat(level.batch(), info.features)) {
    stream << std::exchange(separator, ", ") << (size < 0 ? "*" : std::to_string(size));
  }
  stream << ']';
  if (info.dtype != kText && !is_on(info.device, level.device().value_or(at::kCPU))) stream << " on " << info.device;
}

void print_level(std::ostream& stream, const Storage& level, const std::string& indent) {
  stream << "TensorDict(batch_size=" << level.batch();
  if (const DimNames names = level.dim_names(); !names.empty()) stream << ", names=" << show_names(names);
  if (level.kind() != Kind::Plain) stream << ", kind=" << kind_name(level.kind());
  if (const auto device = level.device()) stream << ", device=" << *device;
  stream << (level.is_locked() ? ", locked" : "") << ") {";
  const std::vector<std::string> names = level.names();
  for (const std::string& name : names) {
    stream << '\n' << indent << "  " << name << ": ";
    if (const std::optional<LeafInfo> info = level.describe(name)) {
      print_leaf(stream, level, *info);
    } else {
      print_level(stream, *level.child(name), indent + "  ");
    }
  }
  const std::vector<std::string> partial = partial_names(level);
  if (!partial.empty()) stream << '\n' << indent << "  (only in some members: " << list_names(partial) << ')';
  stream << (names.empty() && partial.empty() ? "" : "\n" + indent) << '}';
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const TensorDict& td) {
  print_level(stream, storage_of(td), "");
  return stream;
}

}  // namespace tensordict
