#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/io/python.h>
#include <tensordict/core/io/text_json.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/dtype.h>

#include <array>
#include <cstring>
#include <set>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetadata = "__metadata__";
constexpr const char* kVersionField = "tensordict.version";
constexpr const char* kLayoutField = "tensordict.layout";
constexpr const char* kLayoutNames = "names";
constexpr const char* kVersion = "1";
constexpr const char* kVersionWithTexts = "2";
constexpr std::size_t kLengthBytes = 8;

TensorDict dense_form(const TensorDict& td) {
  constexpr std::string_view kRemedy =
      "save: safetensors cannot hold a lazy stack whose members differ, but a folder can: ";
  try {
    return wrap(snapshot(storage_of(td)));
  } catch (const KeyError& error) {
    if (is_even(td)) throw;
    fail<KeyError>(kRemedy, error.what());
  } catch (const ShapeError& error) {
    if (is_even(td)) throw;
    fail<ShapeError>(kRemedy, error.what());
  }
}

/// Lists a tensordict's leaves under unique dotted names, and its structure as the layout.
struct Plan {
  explicit Plan(const TensorDict& td) {
    const TensorDict plain = dense_form(td);
    std::map<Key, std::string> names;
    Json entries = Json::array();
    std::set<std::string> taken{kMetadata};
    for (const Key& key : all_keys(storage_of(plain), true)) {
      Json entry{{"key", std::vector(key.begin(), key.end())}};
      const Value value = plain[key];
      if (value.is_leaf()) {
        const at::Tensor stored = value.is_texts() ? add_texts(key, Access::tensor(value), entry) : value.tensor();
        if (!stored.defined()) {
          entries.push_back(std::move(entry));
          continue;
        }
        check_storable(key, stored);
        std::string name = key.str();
        for (int copy = 2; !taken.insert(name).second; ++copy) name = c10::str(key, '#', copy);
        entry["tensor"] = names[key] = name;
        tensors.push_back({std::move(name), stored});
      } else {
        entry["batch_size"] = value.tensordict().batch_size().vec();
        add_names(entry, value.tensordict());
      }
      entries.push_back(std::move(entry));
    }
    layout = {{"batch_size", plain.batch_size().vec()}, {"entries", std::move(entries)}};
    add_names(layout, plain);
    python_layout = write_python_layout(plain, names);
    // With the widest elements first, every tensor is aligned although there are no gaps.
    std::ranges::stable_sort(tensors, std::greater(),
                             [](const NamedTensor& stored) { return stored.tensor.itemsize(); });
  }

  static void add_names(Json& level, const TensorDict& td) {
    if (td.has_names()) level[kLayoutNames] = write_dim_names(td.names());
  }

  /// Texts go into `entry`, where Python gets them too, while the header has room. Otherwise this returns their bytes.
  at::Tensor add_texts(const Key& key, const at::Tensor& texts, Json& entry) {
    version = kVersionWithTexts;
    entry["shape"] = texts.sizes().vec();
    const std::string lists = texts.numel() == 0 ? dump_json("") : dump_texts(texts, "save: " + quote_key(key));
    if (lists.size() <= room_for_texts) {
      room_for_texts -= lists.size();
      entry["texts"] = Json::parse(lists);
      return {};
    }
    entry["texts"] = nullptr;
    at::Tensor bytes = allocate({std::ssize(lists)}, at::kByte);
    std::memcpy(bytes_for_writing(bytes), lists.data(), lists.size());
    return bytes;
  }

  static void check_storable(const Key& key, const at::Tensor& leaf) {
    if (leaf.is_meta()) fail<TypeError>("save: ", quote_key(key), " is on the meta device, and has no values");
    if (safetensors_name(leaf.scalar_type()).empty()) {
      fail<TypeError>("save: ", quote_key(key), " is ", dtype_name(leaf.scalar_type()),
                      ", which safetensors cannot hold");
    }
  }

  std::vector<NamedTensor> tensors;
  Json layout;
  std::string python_layout;
  const char* version = kVersion;
  std::size_t room_for_texts = std::size_t{16} << 20;
};

Metadata parse_metadata(const Json& header) {
  Metadata metadata;
  const auto found = header.find(kMetadata);
  if (found == header.end() || found->is_null()) return metadata;
  if (!found->is_object()) fail<IoError>(kMetadata, " is not an object");
  for (const auto& item : found->items()) {
    if (!item.value().is_string()) fail<IoError>(kMetadata, " has ", quote(item.key()), ", which is not a string");
    metadata[item.key()] = item.value().get<std::string>();
  }
  return metadata;
}

std::vector<NamedTensor> parse_tensors(const JsonObject& header, const std::shared_ptr<Mapping>& file,
                                       std::size_t start) {
  struct Span {
    std::size_t begin, end;
    const std::string* name;
  };
  const std::size_t available = file->size() - start;
  std::vector<Span> spans;
  std::vector<std::pair<Shape, at::ScalarType>> types;
  for (const std::string& name : header.order) {
    if (name == kMetadata) continue;
    const Json& entry = header.value[name];
    const std::string owner = "tensor " + quote(name);
    const auto& dtype_text = json_member(entry, "dtype", Json::value_t::string, owner).get_ref<const std::string&>();
    const std::optional<at::ScalarType> dtype = parse_safetensors_dtype(dtype_text);
    if (!dtype) fail<IoError>(owner, " has the unsupported dtype ", quote(dtype_text));
    Shape sizes = json_shape(json_member(entry, "shape", Json::value_t::array, owner), owner);
    const Json& offsets = json_member(entry, "data_offsets", Json::value_t::array, owner);
    if (offsets.size() != 2 || !offsets[0].is_number_unsigned() || !offsets[1].is_number_unsigned()) {
      fail<IoError>(owner, " needs two data_offsets");
    }
    const Span span{offsets[0].get<std::size_t>(), offsets[1].get<std::size_t>(), &name};
    if (span.end < span.begin || span.end - span.begin != byte_count(sizes, *dtype, owner)) {
      fail<IoError>(owner, " has the offsets ", offsets.dump(), ", which do not fit ", dtype_text, " ", sizes);
    }
    if (span.end > available) {
      fail<IoError>("the file is cut short: ", owner, " ends at byte ", span.end, " of the data, which has ",
                    available);
    }
    spans.push_back(span);
    types.emplace_back(std::move(sizes), *dtype);
  }
  std::vector<Span> sorted = spans;
  std::ranges::sort(sorted, {}, [](const Span& span) { return std::pair(span.begin, span.end); });
  std::size_t covered = 0;
  for (const Span& span : sorted) {
    if (span.begin != covered) {
      fail<IoError>("tensor ", quote(*span.name), span.begin < covered ? " overlaps another" : " follows unused bytes");
    }
    covered = span.end;
  }
  if (covered != available) fail<IoError>(available - covered, " bytes follow the last tensor");

  std::vector<NamedTensor> tensors;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const auto& [sizes, dtype] = types[i];
    at::Tensor tensor = tensor_in(file, start + spans[i].begin, sizes, dtype);
    if (file->is_shared() && tensor.numel() > 0 && !is_shared_mapping(tensor)) {
      fail<IoError>("tensor ", quote(*spans[i].name),
                    " is misaligned, so writes cannot reach it; convert the file first");
    }
    tensors.push_back({*spans[i].name, std::move(tensor)});
  }
  return tensors;
}

std::map<std::string, at::Tensor> by_name(const std::vector<NamedTensor>& tensors) {
  std::map<std::string, at::Tensor> named;
  for (const auto& [name, tensor] : tensors) named.emplace(name, tensor);
  return named;
}

/// The texts that an entry of the layout describes. They stand in it unless there are `bytes`.
at::Tensor texts_of(const Json& entry, const at::Tensor& bytes, const std::string& owner) {
  const Shape shape = json_shape(json_member(entry, "shape", Json::value_t::array, owner), owner);
  std::optional<at::Tensor> texts;
  if (bytes.defined()) {
    const auto* const first = static_cast<const char*>(bytes.const_data_ptr());
    texts = parse_texts(Json::parse(first, first + bytes.nbytes(), nullptr, /*allow_exceptions=*/false), shape);
  } else {
    texts = parse_texts(entry["texts"], shape);
  }
  if (!texts || texts->sizes() != at::IntArrayRef(shape)) fail<IoError>(owner, " is not texts of shape ", shape);
  return *texts;
}

TensorDict assemble(const std::vector<NamedTensor>& tensors, const Json& layout) {
  constexpr std::string_view kOwner = "the layout";
  std::map<std::string, at::Tensor> unused = by_name(tensors);
  TensorDict td({}, json_shape(json_member(layout, "batch_size", Json::value_t::array, kOwner), kOwner));
  td.set_names(read_dim_names(layout, kLayoutNames, td.batch_size()));
  for (const Json& entry : json_member(layout, "entries", Json::value_t::array, kOwner)) {
    const Json& path = json_member(entry, "key", Json::value_t::array, kOwner);
    if (!std::ranges::all_of(path, &Json::is_string))
      fail<IoError>("the layout has a key that is not a list of strings");
    const Key key(path.get<std::vector<std::string>>());
    if (td.contains(key)) fail<IoError>("the layout has ", quote_key(key), " twice");
    if (entry.contains("batch_size")) {
      td.set(key, TensorDict({}, json_shape(entry["batch_size"], kOwner)));
      TensorDict level = td.get_tensordict(key);
      if (entry.contains(kLayoutNames)) level.set_names(read_dim_names(entry, kLayoutNames, level.batch_size()));
      continue;
    }
    at::Tensor leaf;
    if (entry.contains("tensor") || !entry.contains("texts")) {
      auto found = unused.extract(json_member(entry, "tensor", Json::value_t::string, kOwner).get<std::string>());
      if (!found) fail<IoError>("the layout has ", quote_key(key), ", but its tensor is missing");
      leaf = found.mapped();
    }
    td.set(key, entry.contains("texts") ? texts_of(entry, leaf, quote_key(key)) : leaf);
  }
  if (!unused.empty()) fail<IoError>("the layout leaves out the tensor ", quote(unused.begin()->first));
  return td;
}

SafetensorsFile parse(const std::shared_ptr<Mapping>& file) {
  if (file->size() < kLengthBytes) fail<IoError>("the file is cut short: it has only ", file->size(), " bytes");
  std::uint64_t length = 0;
  std::memcpy(&length, file->data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    fail<IoError>("this is not a safetensors file, or its header is over the limit of ", kMaxHeaderBytes, " bytes");
  }
  if (length > file->size() - kLengthBytes) fail<IoError>("the file is cut short within its header");
  const JsonObject header = parse_json_object(file->text().substr(kLengthBytes, length));
  Metadata metadata = parse_metadata(header.value);
  const std::vector<NamedTensor> tensors = parse_tensors(header, file, kLengthBytes + length);
  const auto version = metadata.extract(kVersionField);
  const auto python = metadata.extract(kPythonLayoutField);
  if (!version && python && python.mapped().starts_with('{')) {
    std::vector<std::string> skipped;
    TensorDict td = read_python_layout(python.mapped(), by_name(tensors), skipped);
    return {std::move(td), std::move(metadata), std::move(skipped)};
  }
  if (!version) return {nest_at_dots(tensors), std::move(metadata)};
  if (version.mapped() != kVersion && version.mapped() != kVersionWithTexts) {
    fail<IoError>("the file has format version ", quote(version.mapped()), ", and this release reads up to ",
                  kVersionWithTexts);
  }
  const auto layout = metadata.extract(kLayoutField);
  if (!layout) fail<IoError>(kMetadata, " lacks ", quote(kLayoutField));
  return {assemble(tensors, parse_json_object(layout.mapped()).value), std::move(metadata)};
}

}  // namespace

TensorDict nest_at_dots(const std::vector<NamedTensor>& tensors) {
  std::set<std::string_view> names;
  for (const NamedTensor& stored : tensors) {
    if (!names.insert(stored.name).second) fail<IoError>("two tensors are named ", quote(stored.name));
  }
  TensorDict td({}, {});
  for (const auto& [name, tensor] : tensors) {
    if (name.empty()) fail<IoError>("a tensor has an empty name");
    bool nests = name.front() != '.' && name.back() != '.' && name.find("..") == std::string::npos &&
                 std::cmp_less(std::ranges::count(name, '.'), kMaxNesting);
    for (std::size_t dot = name.find('.'); nests && dot != std::string::npos; dot = name.find('.', dot + 1)) {
      nests = !names.contains(std::string_view(name).substr(0, dot));
    }
    td.set(nests ? Key::from_dotted(name) : Key(name), tensor);
  }
  return td;
}

void write_safetensors(const TensorDict& td, const fs::path& path, Metadata metadata) {
  const Plan plan(td);
  metadata["format"] = "pt";  // Hugging Face's loaders ask for it.
  metadata[kVersionField] = plan.version;
  metadata[kLayoutField] = dump_json(plan.layout);
  metadata[kPythonLayoutField] = plan.python_layout;
  ObjectWriter members;
  members.add(kMetadata, metadata);
  std::size_t offset = 0;
  for (const auto& [name, tensor] : plan.tensors) {
    members.add(name, {{"dtype", safetensors_name(tensor.scalar_type())},
                       {"shape", tensor.sizes().vec()},
                       {"data_offsets", {offset, offset + tensor.nbytes()}}});
    offset += tensor.nbytes();
  }
  constexpr std::size_t kAlignment = 64;
  std::string header = members.text();
  header.append((kAlignment - (kLengthBytes + header.size()) % kAlignment) % kAlignment, ' ');
  if (header.size() > kMaxHeaderBytes) {
    fail<IoError>("cannot write ", path.string(), ": its header would be over the limit of ", kMaxHeaderBytes,
                  " bytes");
  }
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{header.size()});
  header.insert(0, length.data(), length.size());

  Scratch scratch(path, Scratch::Sort::File);
  FileWriter writer(scratch.path(), path);
  writer.write(header);
  for (const NamedTensor& stored : plan.tensors) writer.write(stored.tensor);
  writer.finish();
  scratch.publish();
}

SafetensorsFile read_safetensors(const fs::path& path, bool write_through) {
  const std::shared_ptr<Mapping> file = Mapping::of_file(path, write_through);
  try {
    SafetensorsFile parsed = parse(file);
    for (const Key& key : write_through ? text_keys(storage_of(parsed.contents)) : Keys()) {
      share_texts(Access::tensor(parsed.contents[key]));
    }
    return parsed;
  } catch (const Error& error) {
    fail<IoError>(path.string(), ": ", error.what());
  }
}

}  // namespace tensordict::detail
