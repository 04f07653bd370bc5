package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/ferrymq/ferry/messaging"
)

// An object is named values in the order in which they are shown.
type object []field

type field struct {
	name  string
	value any
}

// with adds those of fields that are not zero.
func (o object) with(fields ...field) object {
	for _, f := range fields {
		if t, ok := f.value.(time.Time); ok && t.IsZero() {
			continue
		}
		switch f.value {
		case "", 0, false:
		default:
			o = append(o, f)
		}
	}
	return o
}

// jsonLine encodes o. JSON strings cannot hold every byte, so text that is not
// UTF-8 goes in base64, under its name with "_base64" added.
func (o object) jsonLine() []byte {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoded.WriteByte('{')
	for i, f := range o {
		if text, ok := f.value.(string); ok && !utf8.ValidString(text) {
			f = field{f.name + "_base64", []byte(text)}
		}
		if i > 0 {
			encoded.WriteByte(',')
		}
		encoded.WriteString(`"` + f.name + `":`)
		if err := encoder.Encode(f.value); err != nil { // a time past the year 9999
			_ = encoder.Encode(fmt.Sprint(f.value))
		}
		encoded.Truncate(encoded.Len() - len("\n"))
	}
	encoded.WriteString("}\n")
	return escapeJSON(encoded.Bytes())
}

// show is a value for people to read.
func show(value any) string {
	if t, ok := value.(time.Time); ok {
		return t.Local().Format(time.RFC3339)
	}
	return word(fmt.Sprint(value))
}

// A view is a message, with what is known of it besides.
type view struct {
	messaging.Message
	details object
}

func (v view) properties() object {
	return object{}.with(
		field{"queue", v.Queue}, field{"topic", v.Topic}, field{"exchange", v.Exchange}, field{"routing_key", v.RoutingKey},
		field{"id", v.ID},
	).with(v.details...).with(
		field{"key", v.Key}, field{"content_type", v.ContentType}, field{"content_encoding", v.ContentEncoding},
		field{"correlation_id", v.CorrelationID}, field{"reply_to", v.ReplyTo}, field{"type", v.Type},
		field{"app_id", v.AppID}, field{"user_id", v.UserID}, field{"timestamp", v.Timestamp.UTC()},
		field{"priority", int(v.Priority)}, field{"ttl_ms", int(v.TTL.Milliseconds())}, field{"transient", v.Transient},
	)
}

func (v view) jsonLine() []byte {
	o := v.properties()
	text, binary := map[string]string{}, map[string][]byte{}
	for name, value := range v.Headers {
		if utf8.ValidString(value) {
			text[name] = value
		} else {
			binary[name] = []byte(value)
		}
	}
	if len(text) > 0 {
		o = append(o, field{"headers", text})
	}
	if len(binary) > 0 {
		o = append(o, field{"headers_base64", binary})
	}
	return append(o, field{"body", string(v.Body)}).jsonLine()
}

// readable is a line of properties, then the headers and the body below it.
func (v view) readable() []byte {
	var pairs []string
	for _, f := range v.properties() {
		pairs = append(pairs, f.name+"="+show(f.value))
	}
	text := []byte(strings.Join(pairs, " ") + "\n")
	for _, name := range slices.Sorted(maps.Keys(v.Headers)) {
		text = fmt.Appendf(text, "  %s: %s\n", word(name), escape(v.Headers[name]))
	}
	return append(text, escapeLines(string(v.Body), "  | ")...)
}

func (a *app) write(output []byte) error {
	_, err := a.Stdout.Write(output)
	return outputError(err)
}

// result writes the outcome of a command: o with --json, and else the sentence.
func (a *app) result(o object, format string, args ...any) error {
	if a.json {
		return a.write(o.jsonLine())
	}
	return a.write([]byte(escape(fmt.Sprintf(format, args...)) + "\n"))
}

// table writes rows that have the same fields.
func (a *app) table(rows []object) error {
	var out bytes.Buffer
	columns := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	writeRow := func(row object, cell func(field) string) {
		cells := make([]string, len(row))
		for i, f := range row {
			cells[i] = cell(f)
		}
		_, _ = io.WriteString(columns, strings.Join(cells, "\t")+"\n") // to memory
	}
	for i, row := range rows {
		if a.json {
			out.Write(row.jsonLine())
			continue
		}
		if i == 0 {
			writeRow(row, func(f field) string { return strings.ToUpper(f.name) })
		}
		writeRow(row, func(f field) string { return show(f.value) })
	}
	_ = columns.Flush()
	return a.write(out.Bytes())
}
