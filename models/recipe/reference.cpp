// The reference of a registry's types, as Markdown.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/config/pipeline/wrapper.h>
#include <tensordict/models/games.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/rl/environment.h>
#include <tensordict/models/train/options.h>

#include <span>

namespace tensordict {
namespace detail {
namespace {

constexpr const char* kReferenceOpening = R"(# Reference

Every type and field that a [config](configs.md) can name. `tensordict reference` prints this page from the fields' tables,
and `tensordict reference TYPE` one entry of it. To change it, edit those and run `tensordict reference > docs/reference.md`.
)";

struct ReferenceChapter {
  std::type_index kind;
  const char* opening;
};

std::vector<ReferenceChapter> reference_chapters() {
  return {
      {RegistryAccess::kind_of(Role::Module), R"(## Modules

Besides its own fields, each has [`type`, `in_keys`, `out_keys`, `name` and `repeat`](configs.md#wiring). The types from
`linear` to `residual` read one key, and overwrite it unless `out_keys` is given.
)"},
      {RegistryAccess::kind_of(Role::Loss), R"(## Losses

A loss reads the model's outputs and the data's entries, and writes one number for each row. Each has `type`, `in_keys`,
`name`, and `out_keys`, which is `[loss]` unless given. Training minimises the mean of the first out key, and
[logs](training.md#metrics) all.

Those from `cross_entropy` to `nll` average over a row's positions, and take one more in key: a mask that is true at the
positions that count. A row without any has loss 0. A target never broadcasts, though a last dimension of 1 may be
missing on either side.
)"},
      {typeid(DataSource), R"(## Data

A source gives batches with one batch dimension, and [holds some rows out](training.md#held-out-rows).
[Tables](tables.md) says how files are read.
)"},
      {typeid(TurnBasedGame), "## Games\n\nThe `game` of `self_play`. [Games](games.md) shows how to add your own.\n"},
      {typeid(rl::Environment),
       "## Environments\n\nThe `env` of an [agent](agents.md). [Environments](environments.md) shows how to add your "
       "own.\nEvery type also takes `frames`, which [stacks](environments.md#stacked-frames) that many "
       "observations.\n"},
      {typeid(Algorithm),
       "## Algorithms\n\nThe `algorithm` of `train`. [Agents](agents.md) explains those that act.\n"}};
}

/// Types that share a heading.
struct ReferenceEntry {
  std::string about;
  std::vector<std::string> types{};
  std::vector<std::vector<FieldEntry>> tables{};  // one for each type
  std::vector<std::string> examples{};

  void add(const std::string& type, const TypeInfo& info) {
    types.push_back(type);
    tables.push_back(FieldAccess::entries(info.fields));
    if (*info.example != '\0' && std::ranges::count(examples, info.example) == 0) examples.emplace_back(info.example);
  }
  std::vector<std::string> types_with(const FieldEntry& row) const {
    std::vector<std::string> found;
    for (std::size_t i = 0; i < types.size(); ++i) {
      if (std::ranges::count(tables[i], row) > 0) found.push_back(types[i]);
    }
    return found;
  }
  /// The rows that every type here and in `other` has.
  std::vector<FieldEntry> rows_shared_with(const ReferenceEntry& other) const {
    std::vector<FieldEntry> rows = tables[0];
    std::erase_if(
        rows, [&](const FieldEntry& row) { return types_with(row) != types || other.types_with(row) != other.types; });
    return rows;
  }
};

std::vector<ReferenceEntry> reference_entries(const Registry& registry,
                                              const std::function<bool(std::type_index)>& is_wanted) {
  std::vector<ReferenceEntry> entries;
  for (const auto& [kind, type, factory, info] : RegistryAccess::entries(registry)) {
    if (!is_wanted(kind)) continue;
    if (entries.empty() || *info.about == '\0' || entries.back().about != info.about) entries.push_back({info.about});
    entries.back().add(type, info);
  }
  return entries;
}

std::string in_code(const std::vector<std::string>& words) { return "`" + c10::Join("`, `", words) + "`"; }

std::string markdown_row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) {
    for (const char c : cell.empty() ? cell : " " + cell) row += c == '|' ? "\\|" : std::string(1, c == '\n' ? ' ' : c);
    row += " |";
  }
  return row + "\n";
}

/// Many rows that one of `earlier` has too become a link to it.
std::string markdown_table(const ReferenceEntry& entry, std::span<const ReferenceEntry> earlier) {
  constexpr std::size_t kFewestLinked = 6;
  std::vector<FieldEntry> done;
  std::string link;
  for (const ReferenceEntry& other : earlier) {
    const std::vector<FieldEntry> shared = entry.rows_shared_with(other);
    if (shared.size() < kFewestLinked || shared.size() <= done.size()) continue;
    done = shared;
    std::vector<std::string> names;
    std::ranges::transform(shared, std::back_inserter(names), &FieldEntry::name);
    link = markdown_row(
        {in_code(names), "", "", c10::str("As in [`", other.types[0], "`](#", c10::Join("-", other.types), ").")});
  }
  std::string rows;
  for (const std::vector<FieldEntry>& table : entry.tables) {
    for (const FieldEntry& row : table) {
      if (std::ranges::count(done, row) > 0) continue;
      done.push_back(row);
      const std::vector<std::string> owners = entry.types_with(row);
      std::vector<std::string> meaning{owners == entry.types ? "" : "For " + in_code(owners) + ".", row.about,
                                       row.may_change ? "May change on resuming." : ""};
      std::erase(meaning, "");
      rows += markdown_row({in_code({row.name}), row.fallback, row.values, c10::Join(" ", meaning)});
    }
  }
  return done.empty() ? "" : "\n| Field | Default | Values | Meaning |\n|---|---|---|---|\n" + rows + link;
}

std::string markdown_entry(const ReferenceEntry& entry, std::span<const ReferenceEntry> earlier = {}) {
  std::string text = "### " + in_code(entry.types) + "\n" + (entry.about.empty() ? "" : "\n" + entry.about + "\n");
  text += markdown_table(entry, earlier);
  for (std::string example : entry.examples) {
    constexpr std::string_view kNextDocument = "\n---\n";
    for (auto at = example.find(kNextDocument); at != std::string::npos; at = example.find(kNextDocument)) {
      example.replace(at, kNextDocument.size(), "\n```\n\n```yaml\n");
    }
    text += "\n```yaml\n" + example + (example.ends_with('\n') ? "" : "\n") + "```\n";
  }
  return text;
}

}  // namespace
}  // namespace detail

std::string config_reference(const Registry& registry, const std::string& type) {
  using namespace detail;
  std::vector<std::pair<std::string, std::vector<ReferenceEntry>>> chapters;
  const std::vector<ReferenceChapter> known = reference_chapters();
  chapters.reserve(known.size() + 2);
  for (const ReferenceChapter& chapter : known) {
    chapters.emplace_back(chapter.opening,
                          reference_entries(registry, [&](std::type_index kind) { return kind == chapter.kind; }));
  }
  chapters.emplace_back("## Other kinds\n", reference_entries(registry, [&](std::type_index kind) {
                          return std::ranges::count(known, kind, &ReferenceChapter::kind) == 0 &&
                                 kind != typeid(KindWrapper);
                        }));
  std::vector<ReferenceEntry>& sections =
      chapters.emplace_back("## Training\n\nThe two sections that [Training](training.md) explains.\n", 2).second;
  sections[0].add("optimizer", {.fields = optimizer_field_list()});
  sections[1].add("train", {.fields = train_field_list()});

  std::vector<std::string> parts;
  std::vector<std::string> types;
  if (type.empty()) parts.emplace_back(kReferenceOpening);
  for (const auto& [opening, entries] : chapters) {
    if (type.empty() && !entries.empty()) parts.push_back(opening);
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (type.empty()) parts.push_back(markdown_entry(entries[i], std::span(entries).first(i)));
      if (std::ranges::count(entries[i].types, type) > 0) parts.push_back(markdown_entry(entries[i]));
      types.insert(types.end(), entries[i].types.begin(), entries[i].types.end());
    }
  }
  if (parts.empty()) fail<ConfigError>("unknown type ", quote(type), suggest(type, types));
  return c10::Join("\n", parts);
}

}  // namespace tensordict
