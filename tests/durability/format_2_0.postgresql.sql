-- A database as schema revision 2.0 stored it. Every later release must open it whole, so never edit this file.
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
CREATE TABLE store_branches (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    branch integer NOT NULL,
    first_position integer NOT NULL,
    parent_position integer NOT NULL,
    parent_nonce bigint NOT NULL,
    sibling_number integer NOT NULL,
    version bigint NOT NULL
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
    history_mark bigint NOT NULL,
    write_mark bigint NOT NULL,
    draft_mark bigint,
    parent_id text COLLATE pg_catalog."C",
    child_name text COLLATE pg_catalog."C",
    parent_call text,
    redacted_version bigint
);
CREATE TABLE store_draft_chunks (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    first_event integer NOT NULL,
    body text NOT NULL
);
CREATE TABLE store_drafts (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    format text NOT NULL,
    window_body text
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
    cache_write_tokens bigint,
    id text COLLATE pg_catalog."C",
    pinned boolean NOT NULL,
    branch integer NOT NULL,
    ready_from integer,
    nonce bigint NOT NULL,
    ready_for bigint
);
CREATE TABLE store_owner_state (
    owner text NOT NULL COLLATE pg_catalog."C",
    namespace text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    body text,
    data bytea
);
CREATE TABLE store_parts (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    "position" integer NOT NULL,
    part_index integer NOT NULL,
    tokens integer NOT NULL,
    call_position integer,
    call_index integer,
    type text NOT NULL,
    body text NOT NULL,
    exact_json text,
    data bytea,
    branch integer NOT NULL,
    marked_error boolean,
    file_facts text
);
CREATE TABLE store_prompts (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL
);
CREATE TABLE store_spend (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    spent_at bigint NOT NULL,
    nonce bigint NOT NULL,
    owner text COLLATE pg_catalog."C",
    model text,
    input_tokens bigint,
    output_tokens bigint,
    cache_read_tokens bigint,
    cache_write_tokens bigint
);
CREATE TABLE store_state (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    namespace text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    body text,
    data bytea
);
CREATE TABLE store_summaries (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    through integer NOT NULL,
    tokens integer NOT NULL,
    text text NOT NULL,
    branch integer NOT NULL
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
    owner text COLLATE pg_catalog."C",
    branch integer NOT NULL,
    marked_status text
);
CREATE TABLE store_windows (
    conversation_id text NOT NULL COLLATE pg_catalog."C",
    branch integer NOT NULL,
    "position" integer NOT NULL,
    body text NOT NULL
);
INSERT INTO store_alembic_version VALUES ('2.0');
INSERT INTO store_appends VALUES ('run', 'first', '98373e13322af63a4b481afe21b2b2670051375fd867e5f2d979d7d8503803ca', 1, 0);
INSERT INTO store_branches VALUES ('run', 1, 9, 8, 66026888612610, 1, 7);
INSERT INTO store_branches VALUES ('run', 2, 8, 7, 125205339523220, 1, 8);
INSERT INTO store_conversations VALUES ('empty', NULL, NULL, NULL, 0, 0, 0, 0, 1798328658410825, 1798328658410895, 809035489629790528, 6337041719522692198, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_conversations VALUES ('odd/ü ', 'bob', NULL, NULL, 2, 7, 2486, 7, 1798328658394778, 1798328658395680, 4387330508993017949, -7891778007539816379, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_conversations VALUES ('pruned', NULL, NULL, NULL, 2, 5, 54, 11, 1798328658396441, 1798328658410542, 6905560818614308002, 3854988893214816875, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_conversations VALUES ('run', 'ann', '"\"Lost\u0000 bag"', '{"desk":3,"weight":Infinity}', 13, 12, 187, 12, 1798328658271881, 1798328658335550, -5871794031825083596, -5387495657334380166, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_conversations VALUES ('run/helper~0994e239afd5731a', 'ann', NULL, NULL, 1, 3, 38, 3, 1798328658336640, 1798328658340390, -7273509346135387475, 5947792652660832381, NULL, 'run', 'helper', 'm10p1 1798328658331905', NULL);
INSERT INTO store_conversations VALUES ('run/helper~0994e239afd5731a/helper''s helper~590b22e05620b753', 'ann', NULL, NULL, 1, 1, 9, 1, 1798328658341113, 1798328658342349, -2019508597147216643, -1241951570050789932, NULL, 'run/helper~0994e239afd5731a', 'helper''s helper', NULL, NULL);
INSERT INTO store_conversations VALUES ('streaming', NULL, NULL, NULL, 1, 1, 8, 1, 1798518715852314, 1798518715882439, 5165321297105408052, 561358370071527582, -2319805343518073995, NULL, NULL, NULL, NULL);
INSERT INTO store_draft_chunks VALUES ('streaming', 0, '[{"type":"message_start","message":{"id":"msg_1","type":"message","role":"assistant","model":"m","content":[],"usage":{"input_tokens":10,"output_tokens":1}}},{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}},{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Only "}},{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"in "}}]');
INSERT INTO store_drafts VALUES ('streaming', 'anthropic', '[[500,"anthropic",null,0.25,null,false,0.15,true,false,false,null],[0,500,true,null,1.0],1,13,13,[0,0,1.0,300],null,null,null,null,null,"t5cU4NVQMNMNjhJK",1,null,null,null,false]');
INSERT INTO store_messages VALUES ('odd/ü ', 0, 9, 1, 1798328658394852, 9, NULL, NULL, NULL, 'system', NULL, '{"name":"desk","timestamp":1700000000000}', NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 141424472778768, NULL);
INSERT INTO store_messages VALUES ('odd/ü ', 1, 1547, 1, 1798328658394852, 1556, 1, NULL, NULL, 'user', NULL, '{"user":"u42","metadata":{"channel":"web"}}', NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 1901322211789, NULL);
INSERT INTO store_messages VALUES ('odd/ü ', 2, 77, 1, 1798328658394852, 1633, 1, 2, NULL, 'assistant', 'anthropic', '{"model":"model-1","usage":{"input_tokens":120,"output_tokens":30,"cache_read_tokens":100,"cache_write_tokens":5},"stop_reason":"tool_use"}', 'model-1', 120, 30, 100, 5, NULL, false, 0, NULL, 195759890366754, NULL);
INSERT INTO store_messages VALUES ('odd/ü ', 3, 789, 1, 1798328658394852, 2422, 1, 2, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 136903613571303, NULL);
INSERT INTO store_messages VALUES ('odd/ü ', 4, 45, 1, 1798328658394852, 2467, 1, NULL, NULL, 'assistant', NULL, '{"extra":{"phase":"final"}}', NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 169232186500628, NULL);
INSERT INTO store_messages VALUES ('odd/ü ', 5, 4, 1, 1798328658394852, 2471, 1, NULL, NULL, 'auditor', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 42370062082334, NULL);
INSERT INTO store_messages VALUES ('odd/ü ', 6, 15, 2, 1798328658395680, 2486, 1, NULL, 6, 'assistant', 'anthropic', NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 117627340121486, NULL);
INSERT INTO store_messages VALUES ('pruned', 0, 9, 1, 1798328658396500, 9, 0, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 0, 163907690402884, 511);
INSERT INTO store_messages VALUES ('pruned', 7, 7, 1, 1798328658396500, 178, 0, NULL, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 7, 186572918699431, 511);
INSERT INTO store_messages VALUES ('pruned', 8, 9, 1, 1798328658396500, 187, 8, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 8, 179831662646952, 511);
INSERT INTO store_messages VALUES ('pruned', 9, 18, 1, 1798328658396500, 205, 8, 9, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 9576278604385, 399);
INSERT INTO store_messages VALUES ('pruned', 10, 11, 1, 1798328658396500, 216, 8, 9, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 9, 226134167222694, 399);
INSERT INTO store_messages VALUES ('run', 0, 9, 1, 1798328658274033, 9, NULL, NULL, NULL, 'system', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 41035702043004, NULL);
INSERT INTO store_messages VALUES ('run', 1, 9, 1, 1798328658274033, 18, 1, NULL, NULL, 'user', NULL, '{"id":"q1"}', NULL, NULL, NULL, NULL, NULL, 'q1', false, 0, 1, 205092484955709, 511);
INSERT INTO store_messages VALUES ('run', 2, 18, 1, 1798328658274033, 36, 1, 2, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 189740837162673, 399);
INSERT INTO store_messages VALUES ('run', 3, 15, 1, 1798328658274033, 51, 1, 2, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 2, 15752437289493, 399);
INSERT INTO store_messages VALUES ('run', 4, 18, 1, 1798328658274033, 69, 1, 4, NULL, 'assistant', NULL, '{"pinned":true}', NULL, NULL, NULL, NULL, NULL, NULL, true, 0, NULL, 215739505738247, 399);
INSERT INTO store_messages VALUES ('run', 5, 15, 1, 1798328658274033, 84, 1, 4, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 4, 92350408462938, 399);
INSERT INTO store_messages VALUES ('run', 6, 18, 1, 1798328658274033, 102, 1, 6, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 263820286749590, 399);
INSERT INTO store_messages VALUES ('run', 7, 16, 1, 1798328658274033, 118, 1, 6, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 6, 125205339523220, 399);
INSERT INTO store_messages VALUES ('run', 8, 7, 10, 1798328658325447, 125, 1, NULL, NULL, 'assistant', 'anthropic', '{"model":"m","usage":{"input_tokens":850,"output_tokens":5,"cache_read_tokens":0,"cache_write_tokens":0},"stop_reason":"end_turn","extra":{"$list":true},"metadata":{"rating":"good"}}', 'm', 850, 5, 0, 0, NULL, false, 0, 8, 62255518996181, 265);
INSERT INTO store_messages VALUES ('run', 9, 7, 12, 1798328658331905, 132, 9, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 9, 264731965208194, 511);
INSERT INTO store_messages VALUES ('run', 10, 46, 12, 1798328658331905, 178, 9, 10, NULL, 'assistant', NULL, '{"usage":{"input_tokens":9,"output_tokens":8,"cache_read_tokens":7,"cache_write_tokens":2}}', NULL, 9, 8, 7, 2, NULL, false, 0, NULL, 142786021881826, 399);
INSERT INTO store_messages VALUES ('run', 11, 9, 12, 1798328658331905, 187, 9, 10, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 123930675997448, NULL);
INSERT INTO store_messages VALUES ('run', 9, 6, 6, 1798328658306123, 132, 9, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 1, 9, 8492689733250, 511);
INSERT INTO store_messages VALUES ('run', 10, 18, 6, 1798328658306123, 150, 9, 10, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 1, NULL, 133375607373782, 399);
INSERT INTO store_messages VALUES ('run', 8, 8, 4, 1798328658303440, 126, 1, NULL, NULL, 'assistant', 'anthropic', '{"model":"m","usage":{"input_tokens":850,"output_tokens":5,"cache_read_tokens":0,"cache_write_tokens":0},"stop_reason":"end_turn","extra":{"$list":true}}', 'm', 850, 5, 0, 0, NULL, false, 2, 8, 66026888612610, 265);
INSERT INTO store_messages VALUES ('run', 9, 6, 8, 1798328658320911, 132, 9, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 2, 9, 16405092531108, 511);
INSERT INTO store_messages VALUES ('run/helper~0994e239afd5731a', 0, 9, 1, 1798328658340390, 9, 0, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 0, 209404574561945, 511);
INSERT INTO store_messages VALUES ('run/helper~0994e239afd5731a', 1, 18, 1, 1798328658340390, 27, 0, 1, NULL, 'assistant', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, NULL, 21832137770107, 399);
INSERT INTO store_messages VALUES ('run/helper~0994e239afd5731a', 2, 11, 1, 1798328658340390, 38, 0, 1, NULL, 'tool', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 1, 213943932603160, 399);
INSERT INTO store_messages VALUES ('run/helper~0994e239afd5731a/helper''s helper~590b22e05620b753', 0, 9, 1, 1798328658342349, 9, 0, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 0, 68804864012213, 511);
INSERT INTO store_messages VALUES ('streaming', 0, 8, 1, 1798518715854200, 8, 0, NULL, NULL, 'user', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, 0, 201588324752054, 511);
INSERT INTO store_owner_state VALUES ('ann', 'memory', 'likes', '["aisle"]', NULL);
INSERT INTO store_owner_state VALUES ('cy', 'memory', 'photo', NULL, '\x89504e47');
INSERT INTO store_parts VALUES ('odd/ü ', 0, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"You trace lost luggage."}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 1, 0, 8, NULL, NULL, 'Text', '{"type":"Text","text":"Where is it? 🧳"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 1, 1, 765, NULL, NULL, 'FileData', '{"type":"FileData","fileUri":"https://example.org/tag.png","mimeType":"image/png"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 1, 2, 765, NULL, NULL, 'InlineData', '{"type":"InlineData","mimeType":"image/png","data":7}', NULL, '\x89504e4700fffe', 0, NULL, '[["image/png","is damaged",null,null,null]]');
INSERT INTO store_parts VALUES ('odd/ü ', 1, 3, 5, NULL, NULL, 'Resource', '{"type":"Resource","resourceId":"r1","mediaType":"image/png"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 2, 0, 4, NULL, NULL, 'Reasoning', '{"type":"Reasoning","text":"Look it up.","extra":{"signature":"c2lnbmVk"}}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 2, 1, 42, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"tag":"LX-1","odd":"a�b�","big":1000000000000000000000000000000},"callId":"call_1"}', '{"type":"ToolCall","name":"find","args":{"tag":"LX-1","odd":"a\u0000b\ud83d","big":1000000000000000000000000000000},"callId":"call_1"}', '\x', 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 2, 2, 10, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"photo","args":{},"callId":"call_2"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 2, 3, 17, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"refund","args":{"amount":12.5},"callId":"call_3"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 3, 0, 14, 2, 1, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":{"city":"Lisbon","km":"Infinity"},"callId":"call_1","remoteId":"2vxsx-fae"}', '{"type":"ToolOutput","name":"find","output":{"city":"Lisbon","km":Infinity},"callId":"call_1","remoteId":"2vxsx-fae"}', '\x', 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 3, 1, 771, 2, 2, 'ToolOutput', '{"type":"ToolOutput","name":"photo","output":[{"type":"Text","text":"blurred"},{"type":"InlineData","mimeType":"image/png","data":7}],"isError":true,"callId":"call_2","outputIsParts":true}', NULL, '\x89504e4700fffe', 0, NULL, '[["image/png","is damaged",null,null,null]]');
INSERT INTO store_parts VALUES ('odd/ü ', 4, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"It is in Lisbon."}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 4, 1, 9, NULL, NULL, 'Citation', '{"type":"Citation","resourceId":"doc-1","label":"Handling log","uri":"https://example.org/log","excerpt":"scanned at LIS"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 4, 2, 8, NULL, NULL, 'Data', '{"type":"Data","slot":"map","value":{"lat":38.77}}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 4, 3, 7, NULL, NULL, 'Action', '{"type":"Action","name":"notify","payload":{"by":"sms"},"recipients":["aaaaa-aa"],"signature":2}', NULL, '\x0102', 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 4, 4, 12, NULL, NULL, 'AnyPart', '{"type":"AnyPart","value":{"type":"hologram","frames":[1,null]}}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('odd/ü ', 6, 0, 11, NULL, NULL, 'AnyPart', '{"type":"AnyPart","value":{"type":"compaction","content":"All is well."}}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('pruned', 0, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag?"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('pruned', 7, 0, 3, NULL, NULL, 'Text', '{"type":"Text","text":"In Lisbon."}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('pruned', 8, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag?"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('pruned', 9, 0, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":0},"callId":"d0"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('pruned', 10, 0, 7, 9, 0, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"its with and","callId":"d0"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 0, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"You trace lost luggage."}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 1, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag?"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 2, 0, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c0"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 3, 0, 11, 2, 0, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"its with and a reach and with late","callId":"c0"}', NULL, NULL, 0, true, NULL);
INSERT INTO store_parts VALUES ('run', 4, 0, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c1"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 5, 0, 11, 4, 0, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"left its with a will and before with","callId":"c1"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 6, 0, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c2"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 7, 0, 12, 6, 0, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"on still bag bag its noon before late","callId":"c2"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 8, 0, 3, NULL, NULL, 'Text', '{"type":"Text","text":"In Lisbon."}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 9, 0, 3, NULL, NULL, 'Text', '{"type":"Text","text":"Refund it."}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 10, 0, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":0},"callId":"refund"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 10, 1, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":1},"callId":"ask"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 10, 2, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":2},"callId":"late"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 11, 0, 5, 10, 2, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"found","callId":"late"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 9, 0, 2, NULL, NULL, 'Text', '{"type":"Text","text":"Sure?"}', NULL, NULL, 1, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 10, 0, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":0},"callId":"aside"}', NULL, NULL, 1, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 8, 0, 4, NULL, NULL, 'Text', '{"type":"Text","text":"In Oslo."}', NULL, NULL, 2, NULL, NULL);
INSERT INTO store_parts VALUES ('run', 9, 0, 2, NULL, NULL, 'Text', '{"type":"Text","text":"Really?"}', NULL, NULL, 2, NULL, NULL);
INSERT INTO store_parts VALUES ('run/helper~0994e239afd5731a', 0, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag?"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run/helper~0994e239afd5731a', 1, 0, 14, NULL, NULL, 'ToolCall', '{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c0"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run/helper~0994e239afd5731a', 2, 0, 7, 1, 0, 'ToolOutput', '{"type":"ToolOutput","name":"find","output":"its with and","callId":"c0"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('run/helper~0994e239afd5731a/helper''s helper~590b22e05620b753', 0, 0, 5, NULL, NULL, 'Text', '{"type":"Text","text":"Where is my bag?"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_parts VALUES ('streaming', 0, 0, 4, NULL, NULL, 'Text', '{"type":"Text","text":"Is it raining?"}', NULL, NULL, 0, NULL, NULL);
INSERT INTO store_prompts VALUES ('run', 'RrGIQWfE7dMIvPDA', '[4]');
INSERT INTO store_prompts VALUES ('run', 'ew2J8y8OAw8acFOf', '[{"name":"recall","description":"Read an earlier tool output that was hidden or shortened to save space, one page at a time.","input_schema":{"type":"object","properties":{"ref":{"type":"string","description":"The ref in the marker, such as m12p0."},"offset":{"type":"integer","description":"The character to start from. Default 0."}},"required":["ref"]}}]');
INSERT INTO store_prompts VALUES ('run', 'vdBPZqTjGU3oe11O', '[{"role":"system","content":[{"type":"Text","text":"its with and a reach and with late will your still reach a with hotel a still on its still late noon tag before will left and hotel still on"}]}]');
INSERT INTO store_spend VALUES ('odd/ü ', 1798328658394852, 169232186500628, 'bob', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('odd/ü ', 1798328658394852, 195759890366754, 'bob', 'model-1', 120, 30, 100, 5);
INSERT INTO store_spend VALUES ('odd/ü ', 1798328658395680, 117627340121486, 'bob', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('pruned', 1798328658396500, 9576278604385, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('pruned', 1798328658396500, 32317554999880, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('pruned', 1798328658396500, 153565020407377, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('pruned', 1798328658396500, 186572918699431, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('pruned', 1798328658396500, 205076672599467, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('run', 1798328658274033, 189740837162673, 'ann', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('run', 1798328658274033, 215739505738247, 'ann', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('run', 1798328658274033, 263820286749590, 'ann', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('run', 1798328658303440, 66026888612610, 'ann', 'm', 850, 5, 0, 0);
INSERT INTO store_spend VALUES ('run', 1798328658306123, 133375607373782, 'ann', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_spend VALUES ('run', 1798328658325447, 62255518996181, 'ann', 'm', 850, 5, 0, 0);
INSERT INTO store_spend VALUES ('run', 1798328658331905, 142786021881826, 'ann', NULL, 9, 8, 7, 2);
INSERT INTO store_spend VALUES ('run', 1798328658335514, 193603027963368, 'ann', 'summarizer', 5, 4, 3, 2);
INSERT INTO store_spend VALUES ('run/helper~0994e239afd5731a', 1798328658340390, 21832137770107, 'ann', NULL, NULL, NULL, NULL, NULL);
INSERT INTO store_state VALUES ('empty', 'n', 'k', 'null', NULL);
INSERT INTO store_state VALUES ('run', 'graph', 'bytes', NULL, '\x00ff');
INSERT INTO store_state VALUES ('run', 'graph', 'json', '{"step":1}', NULL);
INSERT INTO store_summaries VALUES ('run', 3, 4, 'It is found.', 0);
INSERT INTO store_summaries VALUES ('run', 8, 3, 'It was lost.', 2);
INSERT INTO store_tool_calls VALUES ('odd/ü ', 2, 1, 2, 1798328658394852, 1798328658394852, 3, 0, 'call_1', 'find', 'ok', 'bob', 0, NULL);
INSERT INTO store_tool_calls VALUES ('odd/ü ', 2, 2, 2, 1798328658394852, 1798328658394852, 3, 1, 'call_2', 'photo', 'error', 'bob', 0, NULL);
INSERT INTO store_tool_calls VALUES ('odd/ü ', 2, 3, 2, 1798328658394852, NULL, NULL, NULL, 'call_3', 'refund', 'pending', 'bob', 0, NULL);
INSERT INTO store_tool_calls VALUES ('pruned', 9, 0, 9, 1798328658396500, 1798328658396500, 10, 0, 'd0', 'find', 'ok', NULL, 0, NULL);
INSERT INTO store_tool_calls VALUES ('run', 2, 0, 2, 1798328658274033, 1798328658274033, 3, 0, 'c0', 'find', 'error', 'ann', 0, NULL);
INSERT INTO store_tool_calls VALUES ('run', 4, 0, 4, 1798328658274033, 1798328658274033, 5, 0, 'c1', 'find', 'ok', 'ann', 0, NULL);
INSERT INTO store_tool_calls VALUES ('run', 6, 0, 6, 1798328658274033, 1798328658274033, 7, 0, 'c2', 'find', 'ok', 'ann', 0, NULL);
INSERT INTO store_tool_calls VALUES ('run', 10, 0, 10, 1798328658331905, NULL, NULL, NULL, 'refund', 'find', 'waiting', 'ann', 0, 'waiting');
INSERT INTO store_tool_calls VALUES ('run', 10, 1, 10, 1798328658331905, NULL, NULL, NULL, 'ask', 'find', 'pending', 'ann', 0, NULL);
INSERT INTO store_tool_calls VALUES ('run', 10, 2, 10, 1798328658331905, 1798328658331905, 11, 0, 'late', 'find', 'ok', 'ann', 0, NULL);
INSERT INTO store_tool_calls VALUES ('run', 10, 0, 10, 1798328658306123, NULL, NULL, NULL, 'aside', 'find', 'waiting', 'ann', 1, 'waiting');
INSERT INTO store_tool_calls VALUES ('run/helper~0994e239afd5731a', 1, 0, 1, 1798328658340390, 1798328658340390, 2, 0, 'c0', 'find', 'ok', 'ann', 0, NULL);
INSERT INTO store_windows VALUES ('run', 0, 8, '[[900,"anthropic",null,0.25,null,false,0.15,true,false,false],[1,900,true,null,1.0],8,850,850,[850,850,1.0,507],null,null,"vdBPZqTjGU3oe11O","ew2J8y8OAw8acFOf","RrGIQWfE7dMIvPDA","btWrTI6toyF90aKh",1,"YsZqel",850,0,false]');
INSERT INTO store_windows VALUES ('run', 2, 8, '[[900,"anthropic",null,0.25,null,false,0.15,true,false,false],[1,900,true,null,1.0],8,850,850,[850,850,1.0,507],null,null,"vdBPZqTjGU3oe11O","ew2J8y8OAw8acFOf","RrGIQWfE7dMIvPDA","btWrTI6toyF90aKh",1,"YsZqel",850,0,false]');
ALTER TABLE ONLY store_alembic_version
    ADD CONSTRAINT store_alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY store_appends
    ADD CONSTRAINT store_appends_pkey PRIMARY KEY (conversation_id, key);
ALTER TABLE ONLY store_branches
    ADD CONSTRAINT store_branches_pkey PRIMARY KEY (conversation_id, branch);
ALTER TABLE ONLY store_conversations
    ADD CONSTRAINT store_conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY store_draft_chunks
    ADD CONSTRAINT store_draft_chunks_pkey PRIMARY KEY (conversation_id, first_event);
ALTER TABLE ONLY store_drafts
    ADD CONSTRAINT store_drafts_pkey PRIMARY KEY (conversation_id);
ALTER TABLE ONLY store_messages
    ADD CONSTRAINT store_messages_pkey PRIMARY KEY (conversation_id, branch, "position");
ALTER TABLE ONLY store_owner_state
    ADD CONSTRAINT store_owner_state_pkey PRIMARY KEY (owner, namespace, key);
ALTER TABLE ONLY store_parts
    ADD CONSTRAINT store_parts_pkey PRIMARY KEY (conversation_id, branch, "position", part_index);
ALTER TABLE ONLY store_prompts
    ADD CONSTRAINT store_prompts_pkey PRIMARY KEY (conversation_id, digest);
ALTER TABLE ONLY store_spend
    ADD CONSTRAINT store_spend_pkey PRIMARY KEY (conversation_id, spent_at, nonce);
ALTER TABLE ONLY store_state
    ADD CONSTRAINT store_state_pkey PRIMARY KEY (conversation_id, namespace, key);
ALTER TABLE ONLY store_summaries
    ADD CONSTRAINT store_summaries_pkey PRIMARY KEY (conversation_id, branch, through);
ALTER TABLE ONLY store_tool_calls
    ADD CONSTRAINT store_tool_calls_pkey PRIMARY KEY (conversation_id, branch, "position", part_index);
ALTER TABLE ONLY store_windows
    ADD CONSTRAINT store_windows_pkey PRIMARY KEY (conversation_id, branch, "position");
CREATE INDEX store_branches_by_parent ON store_branches USING btree (conversation_id, parent_position, parent_nonce, sibling_number);
CREATE INDEX store_conversations_by_owner ON store_conversations USING btree (owner, updated_at, id) WHERE (owner IS NOT NULL);
CREATE INDEX store_conversations_by_parent ON store_conversations USING btree (parent_id, child_name) WHERE (parent_id IS NOT NULL);
CREATE INDEX store_conversations_by_time ON store_conversations USING btree (updated_at, id);
CREATE UNIQUE INDEX store_messages_by_id ON store_messages USING btree (conversation_id, id, branch) WHERE (id IS NOT NULL);
CREATE INDEX store_messages_pinned ON store_messages USING btree (conversation_id, branch, pinned, "position") WHERE pinned;
CREATE INDEX store_messages_set_aside ON store_messages USING btree (conversation_id, "position", nonce) WHERE ((branch + 0) <> 0);
CREATE INDEX store_messages_turns ON store_messages USING btree (conversation_id, branch, turn_position) WHERE (turn_position = "position");
CREATE INDEX store_search_newest ON store_messages USING btree (created_at, conversation_id, "position") WHERE (branch = 0);
CREATE INDEX store_search_words ON store_parts USING gin (to_tsvector('simple'::regconfig, regexp_replace(regexp_replace(regexp_replace("left"((((body)::json ->
CASE type
    WHEN 'Text'::text THEN 'text'::text
    WHEN 'ToolCall'::text THEN 'args'::text
    ELSE 'output'::text
END))::text, 200000), '\\\\([nrt])([A-Za-z0-9]*)|\\+u001b\[[0-9;]*m|\\(?:u[0-9a-f]{4}|.)'::text, ' \1\2 \2'::text, 'g'::text), '[\x01-/:-@[-`{-\x7f]+'::text, ' '::text, 'g'::text), '[\u00a0-\u00a9\u00ab\u00bb\u00bf\u2000-\u206f\u3000-\u3002\uff01\uff0c\uff1a\uff1b\uff1f\ufffd]'::text, ' '::text, 'g'::text))) WHERE ((branch = 0) AND (type = ANY (ARRAY['Text'::text, 'ToolCall'::text, 'ToolOutput'::text])));
CREATE INDEX store_spend_by_owner ON store_spend USING btree (owner, spent_at) WHERE (owner IS NOT NULL);
CREATE INDEX store_spend_by_time ON store_spend USING btree (spent_at);
CREATE INDEX store_tool_calls_by_id ON store_tool_calls USING btree (call_id, conversation_id, "position", part_index) WHERE (branch = 0);
CREATE INDEX store_tool_calls_by_name ON store_tool_calls USING btree (name, called_at) WHERE (branch = 0);
CREATE INDEX store_tool_calls_by_owner ON store_tool_calls USING btree (owner, called_at) WHERE ((branch = 0) AND (owner IS NOT NULL));
CREATE INDEX store_tool_calls_by_owner_status ON store_tool_calls USING btree (owner, status, called_at) WHERE ((branch = 0) AND (status <> 'ok'::text) AND (owner IS NOT NULL));
CREATE INDEX store_tool_calls_by_status ON store_tool_calls USING btree (status, called_at) WHERE ((branch = 0) AND (status <> 'ok'::text));
CREATE INDEX store_tool_calls_by_time ON store_tool_calls USING btree (called_at) WHERE (branch = 0);
CREATE INDEX store_tool_calls_open_by_call_id ON store_tool_calls USING btree (conversation_id, branch, call_id, reply_position DESC, "position", part_index) WHERE ((branch = 0) AND (output_position IS NULL));
CREATE INDEX store_tool_calls_open_by_name ON store_tool_calls USING btree (conversation_id, branch, name, reply_position DESC, "position", part_index) WHERE ((branch = 0) AND (output_position IS NULL));
ALTER TABLE ONLY store_appends
    ADD CONSTRAINT store_appends_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_branches
    ADD CONSTRAINT store_branches_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_draft_chunks
    ADD CONSTRAINT store_draft_chunks_fkey FOREIGN KEY (conversation_id) REFERENCES store_drafts(conversation_id);
ALTER TABLE ONLY store_drafts
    ADD CONSTRAINT store_drafts_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_messages
    ADD CONSTRAINT store_messages_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_parts
    ADD CONSTRAINT store_parts_fkey FOREIGN KEY (conversation_id, branch, "position") REFERENCES store_messages(conversation_id, branch, "position");
ALTER TABLE ONLY store_prompts
    ADD CONSTRAINT store_prompts_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_spend
    ADD CONSTRAINT store_spend_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_state
    ADD CONSTRAINT store_state_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_summaries
    ADD CONSTRAINT store_summaries_fkey FOREIGN KEY (conversation_id) REFERENCES store_conversations(id);
ALTER TABLE ONLY store_tool_calls
    ADD CONSTRAINT store_tool_calls_fkey FOREIGN KEY (conversation_id, branch, "position", part_index) REFERENCES store_parts(conversation_id, branch, "position", part_index);
ALTER TABLE ONLY store_windows
    ADD CONSTRAINT store_windows_fkey FOREIGN KEY (conversation_id, branch, "position") REFERENCES store_messages(conversation_id, branch, "position");
