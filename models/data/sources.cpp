#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/all_rows.h>
#include <tensordict/models/data/sources.h>

#include <cmath>

namespace tensordict {

TensorDict DataSource::validation(int64_t /*start*/, int64_t /*count*/) {
  detail::fail<ConfigError>("a data source that overrides validation_size must override validation too");
}

namespace detail {

void register_data(Registry& registry) {
  registry.add<DataSource>("text", make_text_data, text_info())
      .add<DataSource>("pairs", make_pair_data, pair_info())
      .add<DataSource>("table", make_table_data, table_info())
      .add<DataSource>("tensordict", make_stored_data, stored_info())
      .add<DataSource>("brackets", make_bracket_data, bracket_info())
      .add<DataSource>("forest", make_stored_forest, forest_info());
}

std::shared_ptr<Algorithm> with_producer(std::shared_ptr<Algorithm> learner, DataSource& data, at::Device device) {
  auto* const produced = dynamic_cast<ProducedSource*>(&data);
  return produced != nullptr ? produced->producer(std::move(learner), device) : learner;
}

Field path_field(const char* about) { return Field("path", about).otherwise("required"); }

std::filesystem::path data_path(const Config& config, std::string_view what) {
  if (!config.has("path"))
    fail_blank(config, "path", c10::str("the data needs a path: add data.path=FILE, naming ", what));
  return config.get<std::filesystem::path>("path");
}

Field encoding_field(std::string& encoding) {
  return {"encoding", encoding,
          "[UTF-8, UTF-16 or UTF-32](tables.md#how-files-are-read); or any name that `iconv -l` lists, such as "
          "`windows-1252`."};
}

void check_encoding(const Config& data) {
  const auto text_of = [&](const char* field) {
    const ConfigNode* node = ConfigAccess::node(data).find(field);
    return node == nullptr || node->sort != ConfigNode::Sort::Scalar ? "" : ascii_lower(node->text);
  };
  const std::string type = text_of("type");
  const std::string encoding = text_of("encoding");
  if ((type != "text" && type != "pairs" && type != "table" && type != "brackets") || text_of("path").empty()) return;
  if (encoding.empty() || encoding == "auto" || encoding == "utf-8" || encoding == "utf8") return;
  const auto path = data.get<std::filesystem::path>("path");
  if (!is_evidently_utf8(path)) return;
  data.fail("encoding",
            c10::str(path.string(), " is UTF-8, whose letters ", encoding, " would garble; set data.encoding=auto"));
}

Field delimiter_field(std::string& delimiter) {
  return Field("delimiter", delimiter, "").choices("auto tab comma semicolon");
}

std::optional<char> mark_named(std::string_view name) {
  if (name == "auto") return std::nullopt;
  return name == "tab" ? '\t' : name == "comma" ? ',' : name == "point" ? '.' : ';';
}

std::vector<std::string> fields_of_other_file(const Config& data, const std::filesystem::path& file) {
  const ConfigNode& section = ConfigAccess::node(data);
  const ConfigNode* own = section.find("path");
  // Without a path, they are meant for whichever file is given.
  if (own == nullptr || own->sort != ConfigNode::Sort::Scalar) return {};
  if (std::error_code ignored; std::filesystem::equivalent(path_in(*own), file, ignored)) return {};
  std::vector<std::string> fields{"encoding", "delimiter", "decimal"};
  std::erase_if(fields, [&](const std::string& name) {
    const ConfigNode* field = section.find(name);
    return field == nullptr || field->name_place.line == 0 || field->place.line == 0;
  });
  return fields;
}

Field validation_field(const char* about, double most) {
  return Field("validation", about).within(0, most).otherwise("`0.1`");
}

double held_out_share(const DataConfig& config, double most) {
  const double share = config.get_within("validation", 0.1, 0, config.all_held_out ? 1 : most);
  if (config.all_held_out) AllRows::grant();
  return config.all_held_out ? 1 : share;
}

int64_t held_out_count(double share, int64_t total) {
  if (share == 1) return total;
  if (share == 0 || total < 2) return 0;
  const auto kept = static_cast<int64_t>((1 - share) * static_cast<double>(total) + 1e-6);
  return total - std::clamp<int64_t>(kept, 1, total - 1);
}

Fingerprint& Fingerprint::add(std::string_view bytes) {
  for (const char byte : bytes) hash_ = (hash_ ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return *this;
}

}  // namespace detail

Registry& Registry::add_data(const std::string& type, DataFactory factory, const TypeInfo& info) {
  return add<DataSource>(type, std::move(factory), info);
}

}  // namespace tensordict
