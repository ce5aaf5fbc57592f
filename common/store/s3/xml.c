#include "common/store/s3/xml.h"

#include <aws/common/xml_parser.h>
#include <stdio.h>

struct search {
    const char *name, *inner;
    struct blobs *found;
};

static int visit_child(struct aws_xml_node *node, void *context) {
    const struct search *search = context;
    struct aws_byte_cursor name = aws_xml_node_get_name(node);
    if (!aws_byte_cursor_eq_c_str(&name, search->name))
        return AWS_OP_SUCCESS;
    if (search->inner)
        return aws_xml_node_traverse(node, visit_child,
                                     &(struct search){search->inner, NULL, search->found});
    struct aws_byte_buf text;
    aws_byte_buf_init(&text, aws_default_allocator(), 0);
    bool ok =
        aws_xml_node_as_body_unescaped(aws_default_allocator(), node, &text) == AWS_OP_SUCCESS;
    struct buffer ended = {0};
    buffer_add(&ended, text.buffer, text.len);
    ok =
        ok && !ended.failed &&
        blobs_add(search->found, (struct span){(const uint8_t *)buffer_text(&ended), text.len + 1});
    buffer_free(&ended);
    aws_byte_buf_clean_up(&text);
    return ok ? AWS_OP_SUCCESS : aws_raise_error(AWS_ERROR_INVALID_XML);
}

static int visit_root(struct aws_xml_node *node, void *search) {
    return aws_xml_node_traverse(node, visit_child, search);
}

bool xml_find_all(struct span document, const char *name, const char *inner, struct blobs *found) {
    struct aws_xml_parser_options options = {
        .doc = aws_byte_cursor_from_array(document.data, document.size),
        .on_root_encountered = visit_root,
        .user_data = &(struct search){name, inner, found}};
    return document.size && aws_xml_parse(aws_default_allocator(), &options) == AWS_OP_SUCCESS;
}

void xml_find(struct span document, const char *name, char *text, size_t size) {
    struct blobs found = {0};
    xml_find_all(document, name, NULL, &found);
    snprintf(text, size, "%s", blobs_count(&found) ? (const char *)blobs_get(&found, 0).data : "");
    blobs_free(&found);
}
