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
