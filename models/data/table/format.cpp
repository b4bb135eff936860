#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/csv.h>
#include <tensordict/models/data/table/format.h>

namespace tensordict::detail {
namespace {

/// In the order of EntrySchema::Sort.
constexpr std::array<std::string_view, 4> kSortNames{"unknown", "real", "whole", "category"};

std::vector<TableEntry> read_entries(const Config& columns) {
  std::vector<TableEntry> entries;
  for (const std::string& name : columns.fields()) {
    const Config field = columns.child(name);
    try {
      const bool is_list = ConfigAccess::node(field).sort == ConfigNode::Sort::List;
      TableEntry entry{Key::from_dotted(name),
                       is_list ? field.as<std::vector<std::string>>() : std::vector{field.as<std::string>()}, is_list};
      if (entry.columns.empty()) field.fail("the list names no column");
      for (const TableEntry& other : entries) {
        if (!entry.key.starts_with(other.key) && !other.key.starts_with(entry.key)) continue;
        field.fail("this key and " + quote_key(other.key) + " cannot lie one inside the other");
      }
      if (is_list) entry.schema.sort = EntrySchema::Sort::Real;
      entries.push_back(std::move(entry));
    } catch (const KeyError&) {
      rethrow_at(field);
    }
  }
  if (entries.empty()) columns.fail("name some columns, as in {obs: [temperature, pressure], label: status}");
  return entries;
}

void read_categories(const Config& config, std::vector<TableEntry>& entries) {
  for (const std::string& name : config.get<std::vector<std::string>>("categories", {})) {
    bool found = false;
    for (TableEntry& entry : entries) {
      if (entry.is_list || fold_name(entry.columns[0]) != fold_name(name)) continue;
      entry.schema.sort = EntrySchema::Sort::Category;
      found = true;
    }
    if (!found) {
      config.fail("categories",
                  "the column " + quote(name) + " needs a key of its own in data.columns, outside any list");
    }
  }
}

void read_windows(const Config& windows, std::vector<TableEntry>& entries) {
  constexpr int64_t kFarthest = 1'000'000;
  std::vector<std::string> keys;
  keys.reserve(entries.size());
  for (const TableEntry& entry : entries) keys.push_back(entry.key.str());
  for (const std::string& name : windows.fields()) {
    const auto key = std::ranges::find(keys, name);
    if (key == keys.end()) windows.fail(name, "data.columns has no such key" + suggest(name, keys));
    if (!windows.has(name)) continue;
    const auto ends = windows.get<std::vector<int64_t>>(name);
    if (ends.size() != 2 || ends[0] > ends[1] || ends[0] < -kFarthest || ends[1] > kFarthest) {
      windows.fail(name, "expected the first and the last row, up to a million from the present one, such as [-47, 0]");
    }
    entries[key - keys.begin()].window = Window{ends[0], ends[1]};
  }
}

/// Whether `key` is, or lies in, one of the `in_keys` anywhere in a section.
bool is_read_in(const ConfigNode* section, const Key& key) {
  return section != nullptr && std::ranges::any_of(section->children, [&](const ConfigNode& child) {
           return section->name == "in_keys" ? (key.str() + ".").starts_with(child.text + ".")
                                             : is_read_in(&child, key);
         });
}

/// The data is opened before the modules are built, so this goes by the text of their sections.
void mark_targets(const ConfigNode* root, std::vector<TableEntry>& entries) {
  if (root == nullptr) return;
  for (TableEntry& entry : entries) {
    entry.is_target = is_read_in(root->find("loss"), entry.key) && !is_read_in(root->find("model"), entry.key);
  }
}

/// Gives each entry what `saved` has for its key, unless the config now makes it another sort of entry.
void inherit_schema(const std::string& saved, TableFormat& format) {
  const Json whole = Json::parse(saved);
  const Json all = whole.value("table", Json::object());
  format.is_lenient = !all.empty() && !whole.value("strict", false);
  for (TableEntry& entry : format.entries) {
    if (!all.contains(entry.key.str())) continue;
    const Json& one = all.at(entry.key.str());
    const auto sort = std::ranges::find(kSortNames, one.at("sort").get<std::string>()) - kSortNames.begin();
    EntrySchema schema{static_cast<EntrySchema::Sort>(sort % std::ssize(kSortNames)), one.at("names"),
                       one.at("classes"), one.at("fills")};
    const bool agrees = entry.schema.sort == EntrySchema::Sort::Unknown || entry.schema.sort == schema.sort;
    if (!agrees || schema.sort == EntrySchema::Sort::Unknown) continue;
    if (schema.fills.size() != entry.columns.size()) schema.fills.clear();
    entry.schema = std::move(schema);
    entry.is_inherited = true;
  }
}

}  // namespace

bool TableFormat::has_windows() const {
  return std::ranges::any_of(entries, [](const TableEntry& entry) { return entry.window.has_value(); });
}

const TableEntry* TableFormat::find(const Key& key) const {
  const auto found = std::ranges::find(entries, key, &TableEntry::key);
  return found == entries.end() ? nullptr : &*found;
}

Fields table_fields(TableFormat& o) {
  return {Field("columns", "For each key, a list of columns (a float32 vector) or [one column](tables.md#columns).")
              .otherwise("required"),
          Field("categories", "Columns that are categories though they hold numbers."),
          Field("missing", o.missing, "`drop` the row, or fill in the `mean` of the training rows.")
              .choices("error drop mean"),
          Field("na", o.na, "What stands for a missing cell besides an empty one, in any letter case.")
              .otherwise(R"(`[NA, N/A, "#N/A", NaN, "NULL"]`)"),
          Field("windows", "For a key, the first and the last row, counted from the present one: `{obs: [-47, 0]}`."),
          Field("group", o.group, "A column whose values are separate series. A share of each is held out."),
          Field("time", o.time,
                "With `windows`, the column that [the rows are held against](tables.md#series), or `none`."),
          Field("totals", o.totals, "`keep`, if a row that [looks like a total](tables.md#tables-and-pairs) is data.")
              .choices("error keep"),
          Field("decimal", o.decimal, "").choices("auto point comma"),
          delimiter_field(o.delimiter),
          encoding_field(o.encoding)};
}

TableFormat read_table_format(const DataConfig& config) {
  TableFormat format = read_fields(config, table_fields, {.entries = read_entries(config.child("columns"))});
  mark_targets(ConfigAccess::node(config).parent, format.entries);
  read_categories(config, format.entries);
  read_windows(config.section("windows"), format.entries);
  if (format.time != "auto" && format.time != "none" && !format.has_windows()) {
    config.fail("time", "only a series has a time, so give data.windows too, or leave it out");
  }
  try {
    if (!config.schema.empty()) inherit_schema(config.schema, format);
  } catch (const Json::exception& error) {
    fail<IoError>("the checkpoint's record of the table is damaged: ", error.what());
  }
  return format;
}

std::string write_schema(const TableFormat& format) {
  Json all = Json::object();
  for (const TableEntry& entry : format.entries) {
    all[entry.key.str()] = {{"sort", kSortNames.at(static_cast<std::size_t>(entry.schema.sort))},
                            {"names", entry.schema.names},
                            {"classes", entry.schema.classes},
                            {"fills", entry.schema.fills}};
  }
  return dump_json({{"table", all}, {"strict", !format.is_lenient}});
}

std::string schema_for_new_rows(const std::string& schema) {
  Json whole = Json::parse(schema, nullptr, /*allow_exceptions=*/false);
  if (!whole.is_object() || !whole.contains("table") || whole["strict"] == true) return schema;
  whole["strict"] = true;
  return dump_json(whole);
}

bool names_categories(const std::string& schema) {
  const Json whole = Json::parse(schema, nullptr, /*allow_exceptions=*/false);
  if (!whole.is_object() || !whole.contains("table")) return whole.contains("brackets");
  return std::ranges::any_of(whole["table"], [](const Json& entry) { return !entry["names"].empty(); });
}

std::string schema_of_entries(const std::string& schema, const std::function<bool(const std::string& key)>& kept) {
  Json whole = Json::parse(schema, nullptr, /*allow_exceptions=*/false);
  if (whole.contains("brackets") && !kept("label")) {
    whole["brackets"].update({{"labels", "none"}, {"names", Json::array()}, {"classes", 0}});
    return dump_json(whole);
  }
  if (!whole.is_object() || !whole.contains("table")) return schema;
  Json some = Json::object();
  for (const auto& entry : whole["table"].items()) {
    if (kept(entry.key())) some[entry.key()] = entry.value();
  }
  whole["table"] = some;
  return dump_json(whole);
}

}  // namespace tensordict::detail
