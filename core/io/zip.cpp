#include <tensordict/core/error.h>
#include <tensordict/core/io/zip.h>

#ifdef TENSORDICT_HAS_LIBZIP
#include <zip.h>
#endif

#include <memory>

namespace tensordict::detail {

#ifdef TENSORDICT_HAS_LIBZIP

namespace {

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

Archive open_archive(const std::filesystem::path& path, int flags) {
  int code = 0;
  Archive archive(zip_open(path.c_str(), flags, &code), &zip_discard);
  if (archive != nullptr) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string message = zip_error_strerror(&error);
  zip_error_fini(&error);
  throw IoError(message);
}

void check_zip(bool sound, const Archive& archive) {
  if (!sound) throw IoError(zip_strerror(archive.get()));
}

}  // namespace

std::string read_zip(const std::filesystem::path& path, const std::function<void(const ZipMember&)>& visit) {
  const Archive archive = open_archive(path, ZIP_RDONLY);
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    zip_stat_t status;
    check_zip(zip_stat_index(archive.get(), index, 0, &status) == 0, archive);
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive.get(), index, 0),
                                                                  &zip_fclose);
    check_zip(file != nullptr, archive);
    std::size_t left = status.size;
    visit({status.name, left, [&](std::span<std::byte> buffer) {
             const zip_int64_t count = zip_fread(file.get(), buffer.data(), buffer.size());
             left -= buffer.size();
             std::byte beyond{};
             if (count < 0 || (left == 0 && zip_fread(file.get(), &beyond, 1) < 0))
               throw IoError(zip_file_strerror(file.get()));
             if (count != std::ssize(buffer)) throw IoError("it is cut short");
           }});
  }
  const char* comment = zip_get_archive_comment(archive.get(), nullptr, 0);
  return comment != nullptr ? comment : "";
}

void write_zip(const std::filesystem::path& path, const std::vector<ZipSource>& files, const std::string& comment) {
  Archive archive = open_archive(path, ZIP_CREATE | ZIP_TRUNCATE);
  for (const ZipSource& file : files) {
    std::vector<zip_buffer_fragment_t> pieces;
    for (const std::string_view piece : file.pieces) {
      // libzip only reads them.
      if (!piece.empty())
        pieces.push_back({reinterpret_cast<zip_uint8_t*>(const_cast<char*>(piece.data())), piece.size()});
    }
    zip_source_t* source = zip_source_buffer_fragment(archive.get(), pieces.data(), pieces.size(), 0);
    const zip_int64_t index =
        source != nullptr ? zip_file_add(archive.get(), file.name.c_str(), source, ZIP_FL_ENC_UTF_8) : -1;
    if (index < 0) zip_source_free(source);
    check_zip(index >= 0 && zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0, archive);
  }
  check_zip(zip_set_archive_comment(archive.get(), comment.data(), static_cast<zip_uint16_t>(comment.size())) == 0,
            archive);
  check_zip(zip_close(archive.get()) == 0, archive);
  [[maybe_unused]] const zip_t* freed = archive.release();
}

#else

namespace {
constexpr const char* kNoLibzip = "this build has no libzip; install it (Debian: libzip-dev) and build again";
}

std::string read_zip(const std::filesystem::path& /*path*/, const std::function<void(const ZipMember&)>& /*visit*/) {
  throw IoError(kNoLibzip);
}

void write_zip(const std::filesystem::path& /*path*/, const std::vector<ZipSource>& /*files*/,
               const std::string& /*comment*/) {
  throw IoError(kNoLibzip);
}

#endif

}  // namespace tensordict::detail
