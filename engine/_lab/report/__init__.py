"""This package writes self-contained HTML pages. Call `require_extra` before writing one."""
