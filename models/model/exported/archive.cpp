#include <tensordict/core/io/zip.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/model/exported/archive.h>

#include <ATen/ops/empty.h>

#include <algorithm>

namespace tensordict::detail::pt2 {
namespace {

constexpr int64_t kSchemaVersion = 8;

[[noreturn]] void refuse_value(const Json& value, const char* expected) {
  fail<IoError>("it is damaged: ", expected, " was expected, and there is ",
                value.is_structured() ? value.type_name() : value.dump().substr(0, 40));
}

std::vector<int64_t> fixed_sizes(const Json& sizes) {
  if (list(sizes).size() > kMostDims) fail<IoError>("it has a tensor of more than ", kMostDims, " dimensions");
  std::vector<int64_t> numbers;
  for (const Json& size : list(sizes)) numbers.push_back(integer(size.at("as_int")));
  return numbers;
}

/// How many elements there are up to a tensor's last one, or -1 if that makes no sense.
int64_t elements_spanned(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  if (sizes.size() != strides.size() || offset < 0 || __builtin_add_overflow(offset, 1, &offset)) return -1;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    int64_t step = 0;
    if (strides[i] < 0 || __builtin_mul_overflow(sizes[i] - 1, strides[i], &step) ||
        __builtin_add_overflow(offset, step, &offset)) {
      return -1;
    }
  }
  return offset;
}

void check_version(const Json& model) {
  const int64_t major = integer(model.at("schema_version").at("major"));
  if (major == kSchemaVersion) return;
  fail<IoError>("its schema has the major version ", major, ", and this release reads version ", kSchemaVersion,
                ", which PyTorch 2.10 to 2.16 write");
}

}  // namespace

int64_t integer(const Json& value) {
  if (!value.is_number_integer()) refuse_value(value, "an integer");
  return value.get<int64_t>();
}

const std::string& text(const Json& value) {
  if (!value.is_string()) refuse_value(value, "a text");
  return value.get_ref<const std::string&>();
}

const Json::array_t& list(const Json& value) {
  if (!value.is_array()) refuse_value(value, "a list");
  return value.get_ref<const Json::array_t&>();
}

std::pair<const std::string&, const Json&> variant(const Json& value) {
  if (!value.is_object() || value.size() != 1) refuse_value(value, "an object of one member");
  const auto& member = *value.get_ref<const Json::object_t&>().begin();
  return {member.first, member.second};
}

at::ScalarType dtype_from(const Json& code) {
  using enum at::ScalarType;
  static const std::map<int64_t, at::ScalarType> kDtypes{
      {1, Byte},      {2, Char},    {3, Short},          {4, Int},           {5, Long},           {6, Half},
      {7, Float},     {8, Double},  {9, ComplexHalf},    {10, ComplexFloat}, {11, ComplexDouble}, {12, Bool},
      {13, BFloat16}, {28, UInt16}, {29, Float8_e4m3fn}, {30, Float8_e5m2},  {34, UInt32},        {35, UInt64}};
  const auto found = kDtypes.find(integer(code));
  if (found == kDtypes.end()) fail<IoError>("it has a dtype of the unknown number ", integer(code));
  return found->second;
}

Archive::Archive(const std::filesystem::path& path) {
  // PyTorch compresses nothing, but a file may have been packed again.
  constexpr std::size_t kLeastBudget = 16 << 20, kMostGrowth = 50;
  std::error_code error;
  const std::size_t size = std::filesystem::file_size(path, error);
  if (error) throw IoError(error.message());
  budget_ = kLeastBudget + kMostGrowth * size;

  std::map<std::string, std::string> texts;
  read_zip(path, [&](const ZipMember& member) {
    const std::string name = member.name.substr(member.name.find('/') + 1);
    const bool is_data = name.starts_with("data/weights/") || name.starts_with("data/constants/");
    const bool is_text = name == "byteorder" || name == "archive_version" ||
                         (name.ends_with(".json") && (is_data || name.starts_with("models/")));
    if (!is_data && !is_text) return;
    if (texts.contains(name) || records_.contains(name)) fail<IoError>(name, " is in it twice");
    spend(member.size, name);
    if (!is_text) {
      const at::Tensor bytes = records_[name].bytes = at::empty({static_cast<int64_t>(member.size)}, at::kByte);
      return member.read({static_cast<std::byte*>(bytes.data_ptr()), member.size});
    }
    if (member.size > kMaxHeaderBytes) fail<IoError>(name, " has more than ", kMaxHeaderBytes, " bytes");
    member.read(std::as_writable_bytes(std::span(texts[name] = std::string(member.size, '\0'))));
  });

  const auto parse = [&](const std::string& name) {
    if (!texts.contains(name)) {
      fail<IoError>("it has no ", name, "; write it with torch.export.save, in PyTorch 2.10 or later");
    }
    try {
      return parse_json_object(texts[name]).value;
    } catch (const IoError& cause) {
      fail<IoError>(name, ": ", cause.what());
    }
  };
  model_ = parse("models/model.json");
  check_version(model_);
  if (texts["archive_version"] != "0") fail<IoError>("its archive_version is not 0, the only one that is read");
  if (texts["byteorder"] == "big") fail<IoError>("it was written on a big-endian machine");
  tables_["data/weights/"] = parse("data/weights/model_weights_config.json").at("config");
  tables_["data/constants/"] = parse("data/constants/model_constants_config.json").at("config");
}

void Archive::spend(std::size_t bytes, const std::string& name) {
  if (bytes > budget_) fail<IoError>(name, " unpacks to ", bytes, " bytes, which is out of proportion to the file");
  budget_ -= bytes;
  if (bytes >= kBytesWorthChecking) check_memory(static_cast<double>(bytes), name);
}

at::Tensor Archive::tensor(const std::string& name) {
  for (const auto& [folder, table] : tables_) {
    if (!table.contains(name)) continue;
    const Json& entry = table.at(name);
    if (entry.at("use_pickle").get<bool>()) {
      fail<IoError>(quote(name), " is a pickle, which is never read; export plain tensors in place of a subclass");
    }
    const auto record = records_.find(folder + text(entry.at("path_name")));
    if (record == records_.end()) fail<IoError>("the bytes of ", quote(name), " are missing");
    return tensor_in(record->second, entry.at("tensor_meta"), quote(name));
  }
  fail<IoError>(quote(name), " is not among its weights and constants");
}

at::Tensor Archive::tensor_in(Record& record, const Json& meta, const std::string& name) {
  constexpr int64_t kStrided = 7;
  if (integer(meta.at("layout")) != kStrided) fail<IoError>(name, " is not a dense tensor");
  left_the_cpu_ |= text(meta.at("device").at("type")) != "cpu";
  const at::ScalarType dtype = dtype_from(meta.at("dtype"));
  const std::vector<int64_t> sizes = fixed_sizes(meta.at("sizes")), strides = fixed_sizes(meta.at("strides"));
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; })) fail<IoError>(name, " has a negative size");
  const int64_t offset = integer(meta.at("storage_offset").at("as_int"));
  const std::size_t bytes = byte_count(sizes, dtype, name);
  const bool learns = meta.at("requires_grad").get<bool>() && (at::isFloatingType(dtype) || at::isComplexType(dtype));
  if (bytes == 0) return at::empty(sizes, dtype).requires_grad_(learns);

  const int64_t spanned = elements_spanned(sizes, strides, offset);
  if (spanned < 0 || spanned > record.bytes.numel() / static_cast<int64_t>(c10::elementSize(dtype))) {
    fail<IoError>(name, " has the shape ", at::IntArrayRef(sizes), ", the strides ", at::IntArrayRef(strides),
                  " and the offset ", offset, ", which reach beyond its ", record.bytes.numel(), " stored bytes");
  }
  at::Tensor& tensor = record.tensors[c10::str(dtype, at::IntArrayRef(sizes), at::IntArrayRef(strides), offset)];
  if (tensor.defined()) return tensor;
  const at::Tensor view =
      at::empty({0}, dtype == at::kBool ? at::kByte : dtype).set_(record.bytes.storage(), offset, sizes, strides);
  const bool is_whole = view.is_contiguous() && bytes == record.bytes.nbytes();
  if (is_whole && dtype != at::kBool && !std::exchange(record.is_taken, true)) {
    tensor = view;
  } else {
    spend(bytes, name);
    tensor = at::empty(sizes, dtype).copy_(view);
  }
  return tensor.requires_grad_(learns);
}

}  // namespace tensordict::detail::pt2
