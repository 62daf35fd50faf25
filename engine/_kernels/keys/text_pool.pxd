# A text pool stores the bytes of long cells that are created and freed often, which would each cost a call of malloc.
#
# Bytes are carved from blocks, in sizes that are multiples of 8. Freed bytes wait in a list for their size, so a pool
# keeps its highest size until it is freed as a whole. Cells that are too long for a pool do use malloc.
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from engine._kernels.base.memory cimport Usage, allocate, release
from engine._kernels.keys.cells cimport Cell, bytes_of, copy_cell, free_cell, is_long, length_of


cdef enum:
    MOST_POOLED_WORDS = 16
    POOL_BLOCK_WORDS = 512


cdef struct TextPool:
    # The first word of a block, and of freed bytes, links to the next in its list.
    void** blocks
    void** freed[MOST_POOLED_WORDS + 1]     # by size in words
    size_t words_left                       # in the first block


cdef inline size_t pooled_words(const Cell* cell) noexcept nogil:
    """Return the number of words that a cell takes in a pool, which is 0 if it is short or too long."""
    return (length_of(cell) + 7) // 8 if is_long(cell) and length_of(cell) <= 8 * MOST_POOLED_WORDS else 0


cdef inline int copy_to_pool(Usage* usage, TextPool* pool, Cell* target, const Cell* borrowed) except -1 nogil:
    cdef size_t words = pooled_words(borrowed)
    cdef void** text
    if words == 0:
        return copy_cell(usage, target, borrowed)
    text = pool.freed[words]
    if text != NULL:
        pool.freed[words] = <void**>text[0]
    else:
        if pool.words_left < words:
            text = <void**>allocate(usage, 8 * POOL_BLOCK_WORDS)
            text[0] = pool.blocks
            pool.blocks, pool.words_left = text, POOL_BLOCK_WORDS - 1
        text = pool.blocks + POOL_BLOCK_WORDS - pool.words_left
        pool.words_left -= words
    target[0] = Cell(<uint64_t>memcpy(text, bytes_of(borrowed), length_of(borrowed)), borrowed.high)


cdef inline void return_to_pool(Usage* usage, TextPool* pool, Cell* cell) noexcept nogil:
    """Free a cell that `copy_to_pool` made, and leave it empty."""
    cdef size_t words = pooled_words(cell)
    if words == 0:
        free_cell(usage, cell)
        return
    (<void**>cell.low)[0] = pool.freed[words]
    pool.freed[words], cell.high = <void**>cell.low, 0


cdef inline void free_pool(Usage* usage, TextPool* pool) noexcept nogil:
    """Release the memory of a pool whose cells have all been returned."""
    cdef void** block
    while pool.blocks != NULL:
        block, pool.blocks = pool.blocks, <void**>pool.blocks[0]
        release(usage, block, 8 * POOL_BLOCK_WORDS)
    memset(pool, 0, sizeof(TextPool))
