/** An object that holds one body, with what is needed to tell that it is unchanged. */
export interface StoredBody {
  key: string;
  size: number;
  /** The CRC-32 of a body that passed through bucketline. */
  checksum?: number;
  /** For a body that went to S3 directly, by a presigned upload. */
  etag?: string;
}

export interface Listing {
  objects: { key: string; size: number }[];
}
