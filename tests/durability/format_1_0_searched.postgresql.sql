-- A database as schema revision 1.0 stored it, with a fork and a search index. Never edit this file.
CREATE TABLE store_alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE store_appends (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL,
    version bigint NOT NULL,
    "position" integer NOT NULL
);
CREATE TABLE store_conversations (
    id text NOT NULL COLLATE pg_catalog."C",
    owner text COLLATE pg_catalog."C",
    title text,
    metadata text,
    version bigint NOT NULL,
    message_count integer NOT NULL,
    tokens bigint NOT NULL,
    next_position integer NOT NULL,
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    removed_at bigint NOT NULL
);
CREATE TABLE store_messages (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    "position" integer NOT NULL,
    tokens integer NOT NULL,
    version bigint NOT NULL,
    created_at bigint NOT NULL,
    running_tokens bigint NOT NULL,
    turn_position integer,
    reply_position integer,
    compaction_position integer,
    role text NOT NULL,
    origin text,
    envelope text,
    model text,
    input_tokens bigint,
    output_tokens bigint,
    cache_read_tokens bigint,
    cache_write_tokens bigint
);
CREATE TABLE store_parts (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    "position" integer NOT NULL,
    part_index integer NOT NULL,
    tokens integer NOT NULL,
    call_position integer,
    call_index integer,
    kind text NOT NULL,
    body text NOT NULL,
    exact_body text,
    data bytea
);
CREATE TABLE store_summaries (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    through integer NOT NULL,
    tokens integer NOT NULL,
    text text NOT NULL
);
CREATE TABLE store_tool_calls (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    "position" integer NOT NULL,
    part_index integer NOT NULL,
    reply_position integer NOT NULL,
    called_at bigint NOT NULL,
    answered_at bigint,
    output_position integer,
    output_index integer,
    call_id text COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    status text NOT NULL,
    owner text COLLATE pg_catalog."C"
);
INSERT INTO store_alembic_version VALUES ('1.0');
INSERT INTO store_appends VALUES ('c', 'k', '121751110635c7a561c2def31619d57e2eb9d1c7e2d637e0067cc4464c2b6b66', 1, 0);
INSERT INTO store_conversations VALUES ('c', 'ann', NULL, NULL, 4, 4, 2778, 4, 1798870874992203, 1798870875013258, 1798870874992203);
INSERT INTO store_conversations VALUES ('copy', 'ann', NULL, NULL, 2, 5, 2784, 5, 1798870875013951, 1798870875020061, 1798870875013951);
INSERT INTO store_conversations VALUES ('set', NULL, NULL, NULL, 1, 8, 443, 8, 1798870875027545, 1798870875027722, 1798870875027545);
INSERT INTO store_messages VALUES ('c', 0, 2738, 1, 1798870874993857, 2738, 0, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('c', 1, 14, 1, 1798870874993857, 2752, 0, 1, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('c', 2, 12, 2, 1798870875004719, 2764, 0, 1, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('c', 3, 14, 3, 1798870875008570, 2778, 0, 3, NULL, 'assistant', NULL, '{"model":"m","usage":{"input_tokens":30,"output_tokens":5,"cache_read_tokens":20,"cache_write_tokens":1}}', 'm', 30, 5, 20, 1);
INSERT INTO store_messages VALUES ('copy', 0, 2738, 1, 1798870874993857, 2738, 0, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('copy', 1, 14, 1, 1798870874993857, 2752, 0, 1, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('copy', 2, 12, 1, 1798870875004719, 2764, 0, 1, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('copy', 3, 14, 1, 1798870875008570, 2778, 0, 3, NULL, 'assistant', NULL, '{"model":"m","usage":{"input_tokens":30,"output_tokens":5,"cache_read_tokens":20,"cache_write_tokens":1}}', 'm', 30, 5, 20, 1);
INSERT INTO store_messages VALUES ('copy', 4, 6, 2, 1798870875020061, 2784, 0, 3, NULL, 'assistant', NULL, '{"model":"m","usage":{"input_tokens":7,"output_tokens":2,"cache_read_tokens":0,"cache_write_tokens":0}}', 'm', 7, 2, 0, 0);
INSERT INTO store_messages VALUES ('set', 0, 5, 1, 1798870875027722, 5, 0, NULL, NULL, 'user', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('set', 1, 18, 1, 1798870875027722, 23, 0, NULL, NULL, 'assistant', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('set', 2, 70, 1, 1798870875027722, 93, 2, NULL, NULL, 'user', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('set', 3, 70, 1, 1798870875027722, 163, 3, NULL, NULL, 'user', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('set', 4, 70, 1, 1798870875027722, 233, 4, NULL, NULL, 'user', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('set', 5, 70, 1, 1798870875027722, 303, 5, NULL, NULL, 'user', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('set', 6, 70, 1, 1798870875027722, 373, 6, NULL, NULL, 'user', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_messages VALUES ('set', 7, 70, 1, 1798870875027722, 443, 7, NULL, NULL, 'user', 'openai-responses', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_parts VALUES ('c', 0, 0, 2734, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_parts VALUES ('c', 1, 0, 10, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{},"callId":"a"}', NULL, NULL);
INSERT INTO store_parts VALUES ('c', 2, 0, 8, 1, 0, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"In Lisbon.�","callId":"a"}', '{"type":"ToolOutput","name":"find","output":"In Lisbon.\u0000","callId":"a"}', '\x');
INSERT INTO store_parts VALUES ('c', 3, 0, 10, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"send","args":{},"callId":"b"}', NULL, NULL);
INSERT INTO store_parts VALUES ('copy', 0, 0, 2734, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_parts VALUES ('copy', 1, 0, 10, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{},"callId":"a"}', NULL, NULL);
INSERT INTO store_parts VALUES ('copy', 2, 0, 8, 1, 0, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"In Lisbon.�","callId":"a"}', '{"type":"ToolOutput","name":"find","output":"In Lisbon.\u0000","callId":"a"}', '\x');
INSERT INTO store_parts VALUES ('copy', 3, 0, 10, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"send","args":{},"callId":"b"}', NULL, NULL);
INSERT INTO store_parts VALUES ('copy', 4, 0, 2, NULL, NULL, 'Text', '{"type":"Text","text":"Sent."}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 0, 0, 1, NULL, NULL, 'Text', '{"type":"Text","text":"Hi"}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 1, 0, 14, NULL, NULL, 'AnyPart', '{"type":"AnyPart","value":{"type":"configuration_update","reasoning":{"effort":"low"}},"extra":{"$item":true}}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 2, 0, 66, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 3, 0, 66, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 4, 0, 66, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 5, 0, 66, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 6, 0, 66, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_parts VALUES ('set', 7, 0, 66, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? Where is my bag? "}', NULL, NULL);
INSERT INTO store_summaries VALUES ('c', 0, 4, 'A bag is lost.');
INSERT INTO store_summaries VALUES ('copy', 0, 4, 'A bag is lost.');
INSERT INTO store_tool_calls VALUES ('c', 1, 0, 1, 1798870874993857, 1798870875004719, 2, 0, 'a', 'find', 'ok', 'ann');
INSERT INTO store_tool_calls VALUES ('c', 3, 0, 3, 1798870875008570, NULL, NULL, NULL, 'b', 'send', 'pending', 'ann');
INSERT INTO store_tool_calls VALUES ('copy', 1, 0, 1, 1798870874993857, 1798870875004719, 2, 0, 'a', 'find', 'ok', 'ann');
INSERT INTO store_tool_calls VALUES ('copy', 3, 0, 3, 1798870875008570, NULL, NULL, NULL, 'b', 'send', 'pending', 'ann');
ALTER TABLE ONLY store_alembic_version
    ADD CONSTRAINT store_alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY store_appends
    ADD CONSTRAINT store_appends_pkey PRIMARY KEY (conversation_id, key);
ALTER TABLE ONLY store_conversations
    ADD CONSTRAINT store_conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY store_messages
    ADD CONSTRAINT store_messages_pkey PRIMARY KEY (conversation_id, "position");
ALTER TABLE ONLY store_parts
    ADD CONSTRAINT store_parts_pkey PRIMARY KEY (conversation_id, "position", part_index);
ALTER TABLE ONLY store_summaries
    ADD CONSTRAINT store_summaries_pkey PRIMARY KEY (conversation_id, through);
ALTER TABLE ONLY store_tool_calls
    ADD CONSTRAINT store_tool_calls_pkey PRIMARY KEY (conversation_id, "position", part_index);
CREATE INDEX store_conversations_by_owner ON store_conversations USING btree (owner, updated_at, id) WHERE (owner IS NOT NULL);
CREATE INDEX store_conversations_by_time ON store_conversations USING btree (updated_at, id);
CREATE INDEX store_search_words ON store_parts USING gin (to_tsvector('simple'::regconfig, regexp_replace(regexp_replace(regexp_replace("left"((((body)::json ->
CASE kind
    WHEN 'Text'::text THEN 'text'::text
    WHEN 'ToolCall'::text THEN 'args'::text
    ELSE 'output'::text
END))::text, 200000), '\\\\([nrt])([A-Za-z0-9]*)|\\+u001b\[[0-9;]*m|\\(?:u[0-9a-f]{4}|.)'::text, ' \1\2 \2'::text, 'g'::text), '[\x01-/:-@[-`{-\x7f]+'::text, ' '::text, 'g'::text), '[\u00a0-\u00a9\u00ab\u00bb\u00bf\u2000-\u206f\u3000-\u3002\uff01\uff0c\uff1a\uff1b\uff1f\ufffd]'::text, ' '::text, 'g'::text))) WHERE (kind = ANY (ARRAY['Text'::text, 'ToolCall'::text, 'ToolOutput'::text]));
CREATE INDEX store_tool_calls_by_id ON store_tool_calls USING btree (call_id, conversation_id, "position", part_index);
CREATE INDEX store_tool_calls_by_name ON store_tool_calls USING btree (name, called_at);
CREATE INDEX store_tool_calls_by_owner ON store_tool_calls USING btree (owner, called_at) WHERE (owner IS NOT NULL);
CREATE INDEX store_tool_calls_by_status ON store_tool_calls USING btree (status, called_at) WHERE (status <> 'ok'::text);
CREATE INDEX store_tool_calls_by_time ON store_tool_calls USING btree (called_at);
CREATE INDEX store_tool_calls_pending ON store_tool_calls USING btree (conversation_id, status, "position", part_index) WHERE (status = 'pending'::text);
ALTER TABLE ONLY store_appends
    ADD CONSTRAINT store_appends_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_messages
    ADD CONSTRAINT store_messages_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_parts
    ADD CONSTRAINT store_parts_fkey FOREIGN KEY (conversation_id, "position") REFERENCES store_messages(conversation_id, "position");
ALTER TABLE ONLY store_summaries
    ADD CONSTRAINT store_summaries_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_tool_calls
    ADD CONSTRAINT store_tool_calls_fkey FOREIGN KEY (conversation_id, "position", part_index) REFERENCES store_parts(conversation_id, "position", part_index);
