package store

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"time"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
)

// The first letters of keys.
const (
	definitionTag = 'd'
	laneTag       = 'l'
	blobTag       = 'b'
	sharersTag    = 'n'
)

// stateSeq stands for a lane's state, which thus sorts after its chunks and
// shares a page with the newest.
const stateSeq = math.MaxUint64

var blobDataKey = []byte{0}

func idKey(tag byte, id uint64) []byte {
	return binary.BigEndian.AppendUint64(append(make([]byte, 0, 17), tag), id)
}

func laneKey(lane, seq uint64) []byte {
	return binary.BigEndian.AppendUint64(idKey(laneTag, lane), seq)
}

func parseLaneKey(key []byte) (lane, seq uint64, ok bool) {
	if len(key) != 17 || key[0] != laneTag {
		return 0, 0, false
	}
	return binary.BigEndian.Uint64(key[1:]), binary.BigEndian.Uint64(key[9:]), true
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(key, value []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, value)
}

// seal appends the checksum of a value and its key.
func seal(key, value []byte) []byte {
	return binary.LittleEndian.AppendUint32(value, checksum(key, value))
}

func unseal(key, sealed []byte) ([]byte, error) {
	n := len(sealed) - crc32.Size
	if n < 0 || binary.LittleEndian.Uint32(sealed[n:]) != checksum(key, sealed[:n]) {
		return nil, damaged("the value at key %.32q is missing or fails its checksum", key)
	}
	return sealed[:n], nil
}

func appendNumbers(dst []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		dst = binary.AppendUvarint(dst, n)
	}
	return dst
}

// A reader decodes a value that has passed its checksum. It panics on one that
// is cut short all the same, which guard reports.
type reader []byte

func (r *reader) number() uint64 {
	n, size := binary.Uvarint(*r)
	if size <= 0 {
		panic("a number is cut short")
	}
	*r = (*r)[size:]
	return n
}

func appendState(dst []byte, s *broker.LaneState) []byte {
	dst = appendNumbers(dst, s.Queue, uint64(s.Kind), uint64(s.Delay), s.Next, uint64(len(s.Removed)))
	var end uint64
	for _, r := range s.Removed {
		dst, end = appendNumbers(dst, r.Start-end, r.End-r.Start), r.End
	}
	for seq, m := range s.Marks {
		dst = appendNumbers(dst, seq, uint64(m.Losses), uint64(m.Strikes))
	}
	return dst
}

func decodeState(lane uint64, r reader) broker.LaneState {
	s := broker.LaneState{
		LaneInfo: broker.LaneInfo{ID: lane, Queue: r.number(), Kind: broker.LaneKind(r.number()), Delay: time.Duration(r.number())},
		Next:     r.number(),
		Marks:    map[uint64]broker.Mark{},
	}
	var end uint64
	for range r.number() {
		start := end + r.number()
		end = start + r.number()
		s.Removed = append(s.Removed, broker.Range{Start: start, End: end})
	}
	for len(r) > 0 {
		seq := r.number()
		s.Marks[seq] = broker.Mark{Redelivered: true, Losses: uint8(r.number()), Strikes: uint8(r.number())}
	}
	return s
}

// A chunk is a run of a lane's entries.
type chunk struct {
	broker.Range
	blob    uint64 // holds the entries; if 0,
	entries []byte // they are here
}

func decodeChunk(key, sealed []byte) (chunk, error) {
	value, err := unseal(key, sealed)
	if err != nil {
		return chunk{}, err
	}
	_, last, _ := parseLaneKey(key)
	r := reader(value)
	c := chunk{Range: broker.Range{Start: last + 1 - r.number(), End: last + 1}, blob: r.number()}
	c.entries = r
	return c, nil
}

func reasonOf(e *broker.Entry) string {
	if e.Detail == nil {
		return ""
	}
	return e.Detail.Reason
}

// maxEncodedSize bounds what appendEntries adds for e.
func maxEncodedSize(e *broker.Entry) int { return 24 + len(reasonOf(e)) + len(e.Record) }

func appendEntries(dst []byte, entries []broker.Entry) []byte {
	for i := range entries {
		e, reason := &entries[i], reasonOf(&entries[i])
		dst = appendNumbers(dst, uint64(e.At), uint64(e.Attempt), uint64(len(reason)), uint64(len(e.Record)))
		dst = append(append(dst, reason...), e.Record...)
	}
	return dst
}

// decodeEntries appends the entries that keep wants. They share one copy of
// the bytes.
func decodeEntries(dst []broker.Entry, seqs broker.Range, r reader, keep func(seq uint64) bool) []broker.Entry {
	text := string(r)
	for seq := seqs.Start; seq < seqs.End; seq++ {
		e := broker.Entry{Seq: seq, At: int64(r.number()), Attempt: uint32(r.number())}
		reasonSize, recordSize := r.number(), r.number()
		fields := text[len(text)-len(r):][:reasonSize+recordSize]
		if r = r[len(fields):]; !keep(seq) {
			continue
		}
		if e.Record = record.Record(fields[reasonSize:]); reasonSize > 0 {
			e.Detail = &broker.Detail{Reason: fields[:reasonSize]}
		}
		dst = append(dst, e)
	}
	return dst
}
