# Two corrections to ggml's kernels for the CPU. Neither changes a result.

# GCC takes the instruction that configures AMX's tiles to read 8 of its 64 bytes, and drops the
# stores to the rest. On a Xeon with AMX, the first prompt then ends in an illegal instruction.
function(thinkchat_keep_tile_config)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        set(ggml "${CMAKE_CURRENT_SOURCE_DIR}/ggml/src")
        set_property(SOURCE "${ggml}/ggml-cpu/amx/mmq.cpp" DIRECTORY "${ggml}"
            APPEND PROPERTY COMPILE_OPTIONS -fno-tree-dse -fno-dse)
    endif()
endfunction()
cmake_language(DEFER CALL thinkchat_keep_tile_config)

# Attention waits for each key and value to come from memory, the more so as the cells of lanes
# alternate. Asking for them eight cells ahead takes up to half off its time.
function(thinkchat_prefetch_cells)
    set(path "${CMAKE_CURRENT_SOURCE_DIR}/ggml/src/ggml-cpu/ops.cpp")
    set(loop "for (int64_t ic = ic_start; ic < ic_end; ++ic) {")
    set(cell "float s; // KQ value")
    file(READ "${path}" source)
    string(FIND "${source}" "${loop}" found)
    if(found EQUAL -1 OR source MATCHES "thinkchat")
        return()
    endif()
    string(REPLACE "${loop}" "// Changed by thinkchat.
        const size_t key_bytes = ggml_row_size(k->type, DK);
        const size_t value_bytes = ggml_row_size(v->type, DV);
        ${loop}" source "${source}")
    string(REPLACE "${cell}" "if (ic + 8 < ic_end) {
                const int64_t ahead = rows ? std::max(0, rows[ic + 8]) : ic + 8;
                const char * key = (const char *) k->data + ahead*nbk1 + ik2*nbk2 + ik3*nbk3;
                const char * value = (const char *) v->data + ahead*nbv1 + iv2*nbv2 + iv3*nbv3;
                for (size_t at = 0; at < key_bytes; at += 64) __builtin_prefetch(key + at);
                for (size_t at = 0; at < value_bytes; at += 64) __builtin_prefetch(value + at);
            }
            ${cell}" source "${source}")
    file(WRITE "${path}" "${source}")
endfunction()
if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
    thinkchat_prefetch_cells()
endif()
