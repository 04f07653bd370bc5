package sio

import (
	"errors"
	"fmt"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

// ChunkUnits is the most UTF-16 units of JSON that travel in one piece.
const ChunkUnits = 256 << 10

// Split cuts JSON into the slices of its chunks, between characters. If there
// is only one, the JSON needs no chunks.
func Split(data []byte) [][]byte {
	var parts [][]byte
	for len(data) > ChunkUnits {
		end := 0
		for units := 0; end < len(data); {
			r, size := utf8.DecodeRune(data[end:])
			if units += utf16.RuneLen(r); units > ChunkUnits {
				break
			}
			end += size
		}
		if end == len(data) {
			break
		}
		parts, data = append(parts, data[:end]), data[end:]
	}
	return append(parts, data)
}

// AppendChunk appends the argument of a PRODUCE_CHUNK or, if event is not
// empty, of a CONSUME_CHUNK.
func AppendChunk(dst []byte, transferID, event string, index, total int, part []byte) []byte {
	dst = AppendString(append(dst, `{"transferId":`...), transferID)
	if event != "" {
		dst = AppendString(append(dst, `,"event":`...), event)
	}
	dst = strconv.AppendInt(append(dst, `,"index":`...), int64(index), 10)
	dst = strconv.AppendInt(append(dst, `,"total":`...), int64(total), 10)
	return append(AppendString(append(dst, `,"data":`...), string(part)), '}')
}

// The bounds of a Joiner, besides its MaxBytes.
const (
	MaxTransfers  = 16   // unfinished at once
	MaxChunks     = 4096 // in one transfer
	maxTransferID = 255
)

// ErrTooLarge reports chunks past a Joiner's bounds.
var ErrTooLarge = errors.New("chunked message too large")

// A Joiner puts one connection's chunks together, in whatever order they come.
type Joiner struct {
	// MaxBytes bounds the unfinished transfers together. Set it before use.
	MaxBytes int

	held      int
	transfers map[string]*transfer
}

type transfer struct {
	parts       map[int]slice
	total, size int
	refused     bool // its remaining chunks are only counted
}

// Add takes the checked argument of a chunk event. With a transfer's last
// chunk it returns the JSON, not yet checked, and a CONSUME_CHUNK's event;
// before that whole is nil. An error drops the transfer, and the rest of one
// that is too large is skipped.
func (j *Joiner) Add(arg []byte) (event string, whole []byte, err error) {
	var id string
	var data []byte
	index, total := -1, 0
	for key, value := range Members(arg) {
		switch string(key) {
		case "transferId":
			id, _ = String(value)
		case "event":
			event, _ = String(value)
		case "index":
			if index, err = strconv.Atoi(string(value)); err != nil {
				index = -1
			}
		case "total":
			total, _ = strconv.Atoi(string(value))
		case "data":
			data = value
		}
	}
	t := j.transfers[id]
	switch {
	case id == "" || len(id) > maxTransferID || index < 0 || index >= total || at(data, 0) != '"' || t != nil && t.total != total:
		j.drop(id)
		return "", nil, fmt.Errorf("%w: a chunk needs a transferId, an index below the transfer's total, and a string as data", ErrMalformed)
	case total > MaxChunks:
		return "", nil, fmt.Errorf("%w: %d chunks, and the limit is %d", ErrTooLarge, total, MaxChunks)
	case t == nil:
		if t, err = j.begin(id, total); err != nil {
			return "", nil, err
		}
	}
	err = j.keep(t, index, data)
	if len(t.parts) == total {
		if !t.refused {
			whole = t.join()
		}
		j.drop(id)
	}
	return event, whole, err
}

func (j *Joiner) begin(id string, total int) (*transfer, error) {
	for other, t := range j.transfers {
		if t.refused && len(j.transfers) == MaxTransfers {
			j.drop(other)
		}
	}
	if len(j.transfers) == MaxTransfers {
		return nil, fmt.Errorf("%w: %d transfers are unfinished", ErrTooLarge, MaxTransfers)
	}
	if j.transfers == nil {
		j.transfers = make(map[string]*transfer)
	}
	j.transfers[id] = &transfer{parts: make(map[int]slice), total: total}
	return j.transfers[id], nil
}

func (j *Joiner) keep(t *transfer, index int, data []byte) error {
	if t.refused {
		t.parts[index] = slice{}
		return nil
	}
	part := decode(data)
	if cap(part.text) > 2*len(part.text) {
		part.text = append([]byte(nil), part.text...)
	}
	growth := len(part.text) - len(t.parts[index].text)
	t.parts[index] = part
	t.size += growth
	if j.held += growth; j.held <= j.MaxBytes {
		return nil
	}
	for i := range t.parts {
		t.parts[i] = slice{}
	}
	j.held, t.size, t.refused = j.held-t.size, 0, true
	return fmt.Errorf("%w: the limit is %d bytes", ErrTooLarge, j.MaxBytes)
}

func (j *Joiner) drop(id string) {
	if t := j.transfers[id]; t != nil {
		j.held -= t.size
		delete(j.transfers, id)
	}
}

func (t *transfer) join() []byte {
	whole := make([]byte, 0, t.size+utf8.UTFMax*t.total)
	var high rune
	for i := range t.total {
		part := t.parts[i]
		if high != 0 || part.head != 0 {
			whole = utf8.AppendRune(whole, utf16.DecodeRune(high, part.head))
		}
		whole, high = append(whole, part.text...), part.tail
	}
	return whole
}
