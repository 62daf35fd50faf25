/* Large arrays of state get mappings of their own, made of whole huge pages.
 *
 * Rows read such arrays at random, so with small pages nearly every read misses the TLB. A mapping also grows without
 * being copied or cleared, and takes no memory for capacity that is never used. Only memory.pyx includes this file. */
#ifndef FLOODMARK_LARGE_BLOCKS_H
#define FLOODMARK_LARGE_BLOCKS_H

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define FM_HUGE_PAGE ((size_t)1 << 21)

static inline void *fm_resize_on_heap(void *block, size_t old_size, size_t size) {
    char *moved = realloc(block, size + (size == 0));
    if (moved && size > old_size)
        memset(moved + old_size, 0, size - old_size);
    return moved;
}

/* The sanitizers watch only the heap. */
#if defined(MREMAP_FIXED) && defined(MADV_HUGEPAGE) && !defined(__SANITIZE_ADDRESS__)

typedef struct fm_mapping {
    char *start;
    size_t size; /* The bytes after this many are zero, up to the end of the last huge page. */
    struct fm_mapping *next;
} fm_mapping;

static fm_mapping *fm_mappings;
static pthread_mutex_t fm_mappings_lock = PTHREAD_MUTEX_INITIALIZER;

static inline size_t fm_whole_pages(size_t size) {
    return (size + FM_HUGE_PAGE - 1) & ~(FM_HUGE_PAGE - 1);
}

static void fm_remember(fm_mapping *mapping) {
    pthread_mutex_lock(&fm_mappings_lock);
    mapping->next = fm_mappings;
    fm_mappings = mapping;
    pthread_mutex_unlock(&fm_mappings_lock);
}

/* Takes a block's record off the list, or returns NULL for a block of the heap. Hardly any of those is so aligned. */
static inline fm_mapping *fm_take_record(void *block) {
    if (!block || (uintptr_t)block % FM_HUGE_PAGE)
        return NULL;
    pthread_mutex_lock(&fm_mappings_lock);
    fm_mapping **link = &fm_mappings;
    while (*link && (*link)->start != block)
        link = &(*link)->next;
    fm_mapping *found = *link;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&fm_mappings_lock);
    return found;
}

static char *fm_map_aligned(size_t length) {
    char *wide = mmap(NULL, length + FM_HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return NULL;
    char *start = (char *)fm_whole_pages((uintptr_t)wide);
    if (start > wide)
        munmap(wide, start - wide);
    munmap(start + length, wide + FM_HUGE_PAGE - start);
    madvise(start, length, MADV_HUGEPAGE);
    return start;
}

static inline void fm_free(void *block) {
    fm_mapping *mapping = fm_take_record(block);
    if (mapping)
        munmap(mapping->start, fm_whole_pages(mapping->size));
    free(mapping ? (void *)mapping : block);
}

static int fm_grow_mapping(fm_mapping *mapping, size_t old_size, size_t size) {
    size_t old_length = fm_whole_pages(mapping->size), length = fm_whole_pages(size);
    if (length > old_length) {
        char *start = fm_map_aligned(length);
        if (!start)
            return 0;
        if (mremap(mapping->start, old_length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
            return 0; /* The kernel may have unmapped `start` already, so another thread may own it by now. */
        mapping->start = start;
    }
    if (mapping->size > old_size)
        memset(mapping->start + old_size, 0, mapping->size - old_size);
    mapping->size = size;
    return 1;
}

/* Like realloc, but zeroes the bytes from `old_size` on. On failure it returns NULL and leaves `block` valid. */
static void *fm_resize(void *block, size_t old_size, size_t size) {
    fm_mapping *mapping = fm_take_record(block);
    if (!mapping && size < FM_HUGE_PAGE)
        return fm_resize_on_heap(block, old_size, size);
    if (mapping) {
        int grows = size >= mapping->size, has_grown = grows && fm_grow_mapping(mapping, old_size, size);
        fm_remember(mapping);
        if (grows)
            return has_grown ? mapping->start : NULL;
    }
    char *moved = NULL;
    if (size < FM_HUGE_PAGE) {
        moved = fm_resize_on_heap(NULL, 0, size);
    } else if ((mapping = malloc(sizeof(fm_mapping)))) {
        mapping->start = moved = fm_map_aligned(fm_whole_pages(size));
        mapping->size = size;
        moved ? fm_remember(mapping) : free(mapping);
    }
    if (moved && block) {
        memcpy(moved, block, old_size < size ? old_size : size);
        fm_free(block);
    }
    return moved;
}

#else
#define fm_resize fm_resize_on_heap
#define fm_free free
#endif

#endif
